"""Writing out each stage of a compilation, for people to read."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import fx

from stepgraph import torch_private
from stepgraph.compile.dumps.folder import DumpFolder
from stepgraph.compile.dumps.report import Report
from stepgraph.compile.dumps.writing import write_report
from stepgraph.compile.pieces import CompiledPiece
from stepgraph.compile.program import PieceId


class Dump:
    """Owns the debug dump of one compilation. With no folder, every method does nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = DumpFolder(folder) if folder else None

    def start(self) -> None:
        if self._folder:
            self._folder.start()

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

    def graph(self, stage: str, graph: fx.GraphModule) -> None:
        if self._folder:
            number = sum(name.startswith("graphs/") for name in self._folder.names)
            self._folder.write(f"graphs/{number}_{stage}.py", graph.print_readable(False))

    def finish(self, report: Report, static_pieces: Mapping[PieceId, CompiledPiece]) -> None:
        if self._folder:
            for (index, size), piece in static_pieces.items():
                self._folder.write(f"kernels/{index}_at_{size}_tokens.py", piece.generated_code)
            write_report(self._folder, report)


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
