"""Rewrites of the traced graph. They match operations, never model classes."""

from collections.abc import Callable, Sequence

from torch import fx

from stepgraph.compile.dump import Dump
from stepgraph.compile.passes.lora import fuse_adapters
from stepgraph.compile.passes.moe import fuse_expert_sums
from stepgraph.compile.passes.projections import fuse_norms, fuse_projections, fuse_residuals
from stepgraph.compile.passes.rope import fuse_rotation

PASSES: dict[str, Callable[[fx.Graph, str], int]] = {
    "fuse_rotation": fuse_rotation,
    "fuse_projections": fuse_projections,
    "fuse_norms": fuse_norms,
    "fuse_adapters": fuse_adapters,
    "fuse_residuals": fuse_residuals,
    "fuse_expert_sums": fuse_expert_sums,
}
"""In the order they run. Each takes the platform's name, and returns how many rewrites it made."""


def run_passes(
    graph: fx.GraphModule, names: Sequence[str], platform: str, dump: Dump
) -> dict[str, int]:
    dump.graph("traced", graph, "the model as Dynamo traced it")
    counts = {}
    for name in names:
        counts[name] = PASSES[name](graph.graph, platform)
        graph.recompile()
        dump.graph(f"after_{name}", graph, f"after {counts[name]} rewrites by {name}")
    return counts
