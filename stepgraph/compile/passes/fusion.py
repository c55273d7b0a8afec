"""What a pass is, and what it tells of each place where it was tried."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from stepgraph.compile.source_lines import inherit_lines

MUTATED = "an operation in between works in place, as `x += ...` does"


class NotFused(Exception):
    """Why a candidate stays as it is. A pass raises it before it changes anything."""


class Rewrite(NamedTuple):
    results: list[fx.Node]
    """The nodes that were added or changed. The first does the work of those removed."""
    removed: list[fx.Node]


class Outcome(NamedTuple):
    """Of one pass over one graph."""

    rewrites: list[Rewrite]
    refusals: list[tuple[fx.Node, str]]
    """A candidate, and the reason."""
    old_arguments: dict[fx.Node, Any]
    """Each node's `args` and `kwargs` before the pass, in the graph's order."""


class Pass(NamedTuple):
    about: str
    is_candidate: Callable[[fx.Node], object]
    fuse: Callable[[fx.Node, str], Rewrite]
    """It takes a candidate and the platform's name, and may raise `NotFused`."""

    def run(self, graph: fx.Graph, platform: str) -> Outcome:
        outcome = Outcome([], [], {node: (node.args, node.kwargs) for node in graph.nodes})
        for node in list(filter(self.is_candidate, graph.nodes)):
            try:
                rewrite = self.fuse(node, platform)
            except NotFused as reason:
                outcome.refusals.append((node, str(reason)))
            else:
                inherit_lines(rewrite.results[0], rewrite.removed)
                outcome.rewrites.append(rewrite)
        return outcome
