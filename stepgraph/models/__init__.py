"""Plain-PyTorch models. These are the parts to build one from, for `stepgraph.register_model`."""

from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers import (
    Attention,
    CausalLM,
    Embedding,
    LayerNorm,
    Linear,
    MergedLinear,
    RMSNorm,
    output_head,
    split_heads,
)
from stepgraph.models.rotary import Rotary

__all__ = [
    "Attention",
    "Batch",
    "CausalLM",
    "Embedding",
    "LayerNorm",
    "Linear",
    "MergedLinear",
    "ModelConfig",
    "RMSNorm",
    "Rotary",
    "output_head",
    "split_heads",
]
