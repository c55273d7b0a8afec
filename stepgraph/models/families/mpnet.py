"""MPNet: RoBERTa without token types, and with T5's relative position bias in every layer."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from stepgraph.kernels.attention.non_causal_reference import EncoderMask
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.bert import Bert, Roberta
from stepgraph.models.layers.linear import meta_parameter

# transformers has these three fixed.
_NUM_BUCKETS = 32
_MAX_DISTANCE = 128
_PAD_TOKEN_ID = 1


class MPNet(Roberta):
    checkpoint_prefixes = ("mpnet.", "embeddings.", "encoder.")
    defaults: ClassVar = {
        name: value for name, value in Bert.defaults.items() if name != "type_vocab_size"
    } | {"vocab_size": 30527}
    supported: ClassVar = {
        "relative_attention_num_buckets": (_NUM_BUCKETS,),
        "is_causal": (False,),
        "per_layer_config": ({},),
    }
    renames: ClassVar = {
        "attention.attn.q": "query",
        "attention.attn.k": "key",
        "attention.attn.v": "value",
        "attention.attn.o": "out_proj",
        "attention.LayerNorm": "attention_norm",
        "relative_attention_bias.weight": "bucket_bias",
        **Bert.renames,
    }
    buckets: Tensor  # [2 * _MAX_DISTANCE + 1]

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        fixed = {"pad_token_id": _PAD_TOKEN_ID, "type_vocab_size": 0}
        return super().read_config(ModelConfig(config.fields | fixed))

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.bucket_bias = meta_parameter(_NUM_BUCKETS, config.num_attention_heads)
        self.register_buffer("buckets", _bucket_of_each_offset(), persistent=False)

    def attention_mask(self, tokens: Tensor) -> EncoderMask:
        bias = self.bucket_bias.t()[:, self.buckets]
        return EncoderMask(relative_bias=bias, is_attended=self.key_mask(tokens))


def _bucket_of_each_offset() -> Tensor:
    """Each side has half of the buckets: half of them for one distance each, the rest log-spaced.

    An offset is a key's position minus the query's, from -_MAX_DISTANCE to _MAX_DISTANCE.
    """
    per_side = _NUM_BUCKETS // 2
    num_exact = per_side // 2
    offsets = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1, device="cpu")
    distances = offsets.abs()
    ratios = distances.clamp(min=num_exact).float() / num_exact
    fractions = ratios.log() / math.log(_MAX_DISTANCE / num_exact)
    far = (num_exact + (fractions * (per_side - num_exact)).long()).clamp(max=per_side - 1)
    return torch.where(distances < num_exact, distances, far) + per_side * (offsets > 0)
