"""Rewrites of the traced graph. They match operations, never model classes."""

from stepgraph.compile.passes.attention_gate import FUSE_ATTENTION_GATE
from stepgraph.compile.passes.fusion import Pass
from stepgraph.compile.passes.hyper_connections import FUSE_HYPER_CONNECTIONS
from stepgraph.compile.passes.lora import FUSE_ADAPTERS
from stepgraph.compile.passes.moe import FUSE_EXPERT_SUMS
from stepgraph.compile.passes.projections import FUSE_NORMS, FUSE_PROJECTIONS
from stepgraph.compile.passes.quantization import FUSE_QUANTIZATION
from stepgraph.compile.passes.residuals import FUSE_RESIDUALS
from stepgraph.compile.passes.rope import FUSE_ROTATION

PASSES: dict[str, Pass] = {
    "fuse_rotation": FUSE_ROTATION,
    "fuse_attention_gate": FUSE_ATTENTION_GATE,
    "fuse_projections": FUSE_PROJECTIONS,
    "fuse_norms": FUSE_NORMS,
    "fuse_adapters": FUSE_ADAPTERS,
    "fuse_residuals": FUSE_RESIDUALS,
    "fuse_expert_sums": FUSE_EXPERT_SUMS,
    "fuse_hyper_connections": FUSE_HYPER_CONNECTIONS,
    "fuse_quantization": FUSE_QUANTIZATION,
}
"""In the order they run."""
