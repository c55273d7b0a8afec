"""Writing out each stage of a compilation, for people to read."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import fx

from stepgraph import torch_private
from stepgraph.compile.dump_folder import TITLE, DumpFolder
from stepgraph.compile.split import Split


class Dump:
    """Owns the debug dump of one compilation. With no folder, every method does nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = DumpFolder(folder) if folder else None
        self._written: dict[str, str] = {}  # each file's name, and its note in the index

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Start the dump, and write the code that Inductor generates inside the block."""
        if self._folder is None:
            yield
            return
        self._folder.start()
        with torch_private.generated_code() as sources:
            yield
        for index, source in enumerate(sources):
            self._write(
                f"kernels/{index}.py", source, f"what Inductor generated in compile {index}"
            )

    @contextlib.contextmanager
    def decompiling(self) -> Iterator[None]:
        """Write depyf's decompilation of what Dynamo traces inside the block."""
        if self._folder is None:
            yield
            return
        # depyf overwrites and deletes by name, so it gets a folder of its own.
        with tempfile.TemporaryDirectory(prefix="stepgraph-") as scratch:
            try:
                with _decompiling(Path(scratch)):
                    yield
            finally:
                for path in sorted(Path(scratch).iterdir()):
                    self._folder.write(f"depyf/{path.name}", path.read_bytes())
                    if path.name.startswith("full_code_"):
                        note = "depyf's source for Dynamo's bytecode and guards"
                        self._written[f"depyf/{path.name}"] = note

    def graph(self, stage: str, graph: fx.GraphModule, note: str) -> None:
        if self._folder:
            number = sum(name.startswith("graphs/") for name in self._written)
            self._write(f"graphs/{number}_{stage}.py", graph.print_readable(False), note)

    def pieces(self, split: Split) -> None:
        if not self._folder:
            return
        lines = []
        for call in split.plan.calls:
            target = f"piece_{call.target}" if isinstance(call.target, int) else call.target
            lines.append(f"{call.results} = {target}{call.arguments}")
        for index, source in split.plan.sources.items():
            lines.append(f"{index} = {source.name}")
        self._write("pieces/order.txt", "\n".join(lines), "the calls of one forward")
        for index, piece in enumerate(split.pieces):
            self._write(
                f"pieces/{index}.py", piece.print_readable(False), f"distinct piece {index}"
            )

    def index(self, summary: dict[str, Any]) -> None:
        if self._folder:
            lines = [TITLE, "", *(f"- {name}: {value}" for name, value in summary.items()), ""]
            lines += ["| File | What it holds |", "|---|---|"]
            lines += [f"| [{name}]({name}) | {note} |" for name, note in self._written.items()]
            self._folder.write("index.md", ("\n".join(lines) + "\n").encode())

    def _write(self, name: str, text: str, note: str) -> None:
        assert self._folder
        self._folder.write(name, f"{text}\n".encode())
        self._written[name] = note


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
