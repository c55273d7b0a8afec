"""Writing out each stage of a compilation, for people to read."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import fx

from stepgraph import torch_private
from stepgraph.compile.split import Split

_FOLDERS = ("graphs", "pieces", "kernels", "depyf")
_TITLE = "# How stepgraph compiled this model"


class Dump:
    """With no folder, it does nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._written: dict[str, str] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        self._start(self._folder)
        with torch_private.generated_code() as sources:
            yield
        for index, source in enumerate(sources):
            self._write(
                f"kernels/{index}.py", source, f"what Inductor generated in compile {index}"
            )
        for path in sorted(self._folder.glob("depyf/full_code_*.py")):
            self._written[f"depyf/{path.name}"] = "depyf's source for Dynamo's bytecode and guards"

    def decompiling(self) -> contextlib.AbstractContextManager[None]:
        return _decompiling(self._folder / "depyf") if self._folder else contextlib.nullcontext()

    def graph(self, stage: str, graph: fx.GraphModule, note: str) -> None:
        if self._folder:
            number = sum(name.startswith("graphs/") for name in self._written)
            self._write(f"graphs/{number}_{stage}.py", graph.print_readable(False), note)

    def pieces(self, split: Split) -> None:
        if not self._folder:
            return
        calls = [
            f"{call.results} = {target}{call.arguments}"
            for call in split.wiring.calls
            for target in [f"piece_{call.target}" if isinstance(call.target, int) else call.target]
        ]
        names = [f"{place} = {source.name}" for place, source in split.wiring.sources.items()]
        self._write("pieces/order.txt", "\n".join(calls + names), "the calls of one forward")
        for index, piece in enumerate(split.pieces):
            self._write(
                f"pieces/{index}.py", piece.print_readable(False), f"distinct piece {index}"
            )

    def index(self, summary: dict[str, Any]) -> None:
        if self._folder:
            lines = [_TITLE, "", *(f"- {name}: {value}" for name, value in summary.items()), ""]
            lines += ["| File | What it holds |", "|---|---|"]
            lines += [f"| [{name}]({name}) | {note} |" for name, note in self._written.items()]
            (self._folder / "index.md").write_text("\n".join(lines) + "\n")

    def _write(self, name: str, text: str, note: str) -> None:
        assert self._folder
        (self._folder / name).write_text(text + "\n")
        self._written[name] = note

    @staticmethod
    def _start(folder: Path) -> None:
        """Replace an earlier dump, and nothing else."""
        index = folder / "index.md"
        ours = index.is_file() and index.read_text().startswith(_TITLE)
        for name in (*_FOLDERS, index.name):
            if (folder / name).exists() and not ours:
                raise ValueError(f"debug_dump_path {folder} already holds {name}; choose another")
        for name in _FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir(parents=True)
        index.write_text(_TITLE)


@contextlib.contextmanager
def _decompiling(folder: Path) -> Iterator[None]:
    import depyf

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", message=".*You are trying to debug")
        load = torch_private.code_loader()
        stack.enter_context(depyf.prepare_debug(str(folder)))
        # depyf's hook on Inductor's loader rejects newer arguments, and we list kernels ourselves.
        stack.enter_context(torch_private.using_code_loader(load))
        yield
