"""Plain-PyTorch models. These are the parts to build one from, for `stepgraph.register_model`."""

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.causal_lm import CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.attention import Attention, split_heads
from stepgraph.models.layers.basic import Embedding, LayerNorm, RMSNorm
from stepgraph.models.layers.linear import Linear, MergedLinear
from stepgraph.models.layers.moe import Experts, Router
from stepgraph.models.layers.rotary import Rotary

__all__ = [
    "Attention",
    "Batch",
    "CausalLM",
    "Embedding",
    "Experts",
    "LayerNorm",
    "Linear",
    "MergedLinear",
    "ModelConfig",
    "RMSNorm",
    "Rotary",
    "Router",
    "Routing",
    "output_head",
    "split_heads",
]
