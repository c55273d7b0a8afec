"""Rewrites of the traced graph. They match operations, never model classes."""

from collections.abc import Callable, Sequence

from torch import fx

from stepgraph.compile.dump import Dump

PASSES: dict[str, Callable[[fx.Graph], int]] = {}
"""In the order they run. Each returns how many places it rewrote."""


def run_passes(graph: fx.GraphModule, names: Sequence[str], dump: Dump) -> dict[str, int]:
    dump.graph("traced", graph, "the model as Dynamo traced it")
    counts = {}
    for name in names:
        counts[name] = PASSES[name](graph.graph)
        graph.recompile()
        dump.graph(f"after_{name}", graph, f"after {counts[name]} rewrites by {name}")
    return counts
