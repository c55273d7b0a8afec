"""gpt-oss: attention sinks, a window in every other layer, and biased, clamped experts."""

import re
from collections.abc import Iterator
from typing import ClassVar

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.linear.projection_reference import SWIGLU_OAI
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.config import FULL, SLIDING, ModelConfig, layer_type, window_of
from stepgraph.models.families.llama import SHARED_DEFAULTS, Llama, SelfAttention
from stepgraph.models.layers.attention import split_heads
from stepgraph.models.layers.linear import meta_parameter
from stepgraph.models.layers.moe import Experts, Router
from stepgraph.models.layers.rotary import Rotary

_SWIGLU_LIMIT = 7.0
"""transformers ignores the config's field."""
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_STACKED_NAME = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(|_blocks|_scales|_bias)")
_SUFFIXES = {"": "weight", "_blocks": "weight", "_scales": "scale", "_bias": "bias"}
_NUM_DIMENSIONS = {"": 3, "_blocks": 4, "_scales": 3, "_bias": 2}


class SinkAttention(SelfAttention):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        bias = config.get("attention_bias", False)
        super().__init__(config, qkv_bias=bias, output_bias=bias, window=window)
        self.sinks = meta_parameter(config.num_attention_heads)

    def forward(self, x: Tensor, rotary: Rotary | None, batch: Batch) -> Tensor:
        assert rotary is not None
        query, key, value = (split_heads(y, self.attention.head_size) for y in self.qkv_proj(x))
        query = rotary(query, batch.positions)
        key = rotary(key, batch.positions)
        return self.o_proj(self.attention(query, key, value, batch, sinks=self.sinks))


class GptOssMoE(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        num_experts = config.num_local_experts
        self.router = Router(size, num_experts, bias=True)
        # A softmax over the top-k logits equals one over all, renormalized.
        routing = Routing(config.num_experts_per_tok)
        inner = config.intermediate_size
        self.experts = Experts(
            num_experts, size, inner, routing, SWIGLU_OAI, bias=True, limit=_SWIGLU_LIMIT
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.router, batch)


class GptOss(Llama):
    defaults: ClassVar = SHARED_DEFAULTS | {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    supported: ClassVar = {
        **Llama.supported,
        "hidden_act": ("silu",),
        "swiglu_limit": (_SWIGLU_LIMIT,),
    }

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        if config.get("rope_parameters") is None and not config.get("rope_scaling"):
            config = ModelConfig(config.fields | {"rope_parameters": _DEFAULT_ROPE})
        return super().read_config(config)

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        attention_type = layer_type(config, layer, FULL if layer % 2 else SLIDING)
        return SinkAttention(config, window_of(config, attention_type))

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        return GptOssMoE(config)

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, part in _split_by_expert(checkpoint_name, tensor):
            yield from super().map_weights(name, part)


def _split_by_expert(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of a tensor that stacks a layer's experts, under the usual names. Others pass."""
    match = _STACKED_NAME.fullmatch(name)
    if match is None:
        yield name, tensor
        return
    experts, projection, kind = match.groups()
    if tensor.ndim != _NUM_DIMENSIONS[kind]:
        raise ValueError(f"{name} has {tensor.ndim} dimensions, not {_NUM_DIMENSIONS[kind]}")
    if kind == "":  # [experts, inputs, outputs]
        tensor = tensor.transpose(1, 2)
    elif kind == "_blocks":  # MXFP4: [experts, outputs, groups, bytes]
        tensor = tensor.flatten(2)
    for expert, rows in enumerate(tensor):
        if projection == "down_proj":
            parts = {"down_proj": rows}
        else:
            parts = {"gate_proj": rows[0::2], "up_proj": rows[1::2]}
        for part, values in parts.items():
            yield f"{experts}.{expert}.{part}.{_SUFFIXES[kind]}", values
