"""The lines of the model's own code that the nodes of a traced graph stand for."""

import functools
import linecache
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import fx

from stepgraph.compile.fingerprints import is_library_file

_KEY = "source_lines"
_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in (.+)$', re.M)
_PACKAGE = Path(__file__).parents[1]


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str


def record_lines(graph: fx.Graph) -> None:
    """Give each node its line. torch prints the innermost frame, so that becomes the only one."""
    for node in graph.nodes:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if _is_model_code(frame[0])]
        if own and node.op != "placeholder":
            file, number, function = own[-1]
            text = linecache.getline(file, int(number)).strip()
            node.meta[_KEY] = (SourceLine(file, int(number), text),)
            node.meta["stack_trace"] = (
                f'  File "{file}", line {number}, in {function}\n    {text}\n'
            )


def lines_of(nodes: Iterable[fx.Node]) -> list[SourceLine]:
    return sorted({line for node in nodes for line in node.meta.get(_KEY, ())})


def inherit_lines(node: fx.Node, others: Iterable[fx.Node]) -> None:
    """`node` now does the work of `others` too."""
    node.meta[_KEY] = tuple(lines_of([node, *others]))


@functools.cache
def _is_model_code(file: str) -> bool:
    """Our layers are a library, as torch's are. Our families are models."""
    if Path(file).is_relative_to(_PACKAGE):
        return Path(file).is_relative_to(_PACKAGE / "models" / "families")
    return not is_library_file(file)
