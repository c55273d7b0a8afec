"""DeepSeek-V2 and V3: latent attention, and experts in groups beside shared ones."""

import math
import re
from typing import ClassVar

from torch import Tensor, nn

from stepgraph.kernels.attention.mla_reference import Latent
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.llama import SHARED_DEFAULTS, GatedMLP, Llama
from stepgraph.models.families.mixtral import SparseMLP
from stepgraph.models.layers.attention import LatentAttention, split_heads
from stepgraph.models.layers.basic import RMSNorm
from stepgraph.models.layers.linear import Linear, MergedLinear
from stepgraph.models.layers.rotary import Rotary

_INNER_EPS = 1e-6
_GROUP_LEADERS = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}
_DEFAULTS = {
    **{name: x for name, x in SHARED_DEFAULTS.items() if name not in ("head_dim", "layer_types")},
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
}
# DeepSeek's own code reads moe_layer_freq, scoring_func and topk_method, and transformers takes
# them from the architecture. Only values on which the two agree are run.
_SUPPORTED = {**PLAIN_DECODER, "attention_bias": (False,), "moe_layer_freq": (1,)}


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        heads, rank, rotated = (
            config.num_attention_heads,
            config.kv_lora_rank,
            config.qk_rope_head_dim,
        )
        plain, value_size = config.qk_nope_head_dim, config.v_head_dim
        self.head_size, self.interleaved = plain + rotated, bool(config.rope_interleave)

        query_rank, query_size = config.get("q_lora_rank"), heads * self.head_size
        parts = {"q_a_proj": query_rank} if query_rank else {"q_proj": query_size}
        self.in_proj = MergedLinear(
            config.hidden_size, parts | {"kv_a_proj_with_mqa": rank + rotated}
        )
        self.q_a_layernorm = RMSNorm(query_rank, _INNER_EPS) if query_rank else nn.Identity()
        self.q_b_proj = Linear(query_rank, query_size) if query_rank else nn.Identity()
        self.kv_a_layernorm = RMSNorm(rank, _INNER_EPS)
        self.kv_b_proj = Linear(rank, heads * (plain + value_size), packable=False)
        self.kv_b_proj.adaptable = False
        self.attention = LatentAttention(rank, rotated, self.head_size**-0.5 * _sharpening(config))
        self.o_proj = Linear(heads * value_size, config.hidden_size)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        query, compressed = self.in_proj(x)
        query = split_heads(self.q_b_proj(self.q_a_layernorm(query)), self.head_size)
        gain, expansion = self.kv_a_layernorm.weight, self.kv_b_proj.weight
        latent = Latent(gain, _INNER_EPS, rotary.table, self.interleaved, expansion)
        return self.o_proj(self.attention(query, compressed, latent, batch))


class WithSharedExperts(SparseMLP):
    def __init__(self, config: ModelConfig, bias: bool) -> None:
        inner, shared = config.moe_intermediate_size, config.get("n_shared_experts", 0)
        corrected = config.topk_method == "noaux_tc"
        experts = config.n_routed_experts
        super().__init__(config, experts, inner, _routing(config), corrected, float32_logits=True)
        self.shared_experts = GatedMLP(config, shared * inner, bias) if shared else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        routed = super().forward(x, batch)
        return routed if self.shared_experts is None else routed + self.shared_experts(x, batch)


class DeepSeekV2(Llama):
    defaults: ClassVar = _DEFAULTS | {
        "vocab_size": 102400,
        "mlp_bias": False,
        "first_k_dense_replace": 0,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": None,
        "moe_intermediate_size": 1407,
        "scoring_func": "softmax",
        "topk_method": "greedy",
        "n_group": None,
        "topk_group": None,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "num_mtp_layers": 0,
    }
    aliases: ClassVar = {
        "num_experts": "n_routed_experts",
        "num_nextn_predict_layers": "num_mtp_layers",
    }
    supported: ClassVar = _SUPPORTED | {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
        "rope_interleave": (True,),
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        count = config.get("num_mtp_layers", 0)
        self.prediction_layers = list(range(len(self.layers), len(self.layers) + count))

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """`Llama` builds its RoPE table for `head_dim`."""
        config = super().read_config(config)
        return ModelConfig(config.fields | {"head_dim": config.qk_rope_head_dim})

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return SelfAttention(config)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        bias = self.has_mlp_bias(config)
        if layer < config.get("first_k_dense_replace", 0):
            return GatedMLP(config, bias=bias)
        return WithSharedExperts(config, bias)

    def own_name(self, stored: str) -> str | None:
        """Layers past the last predict further tokens, which plain decoding does not need."""
        found = re.match(r"model\.layers\.(\d+)\.", stored)
        spare = found and int(found[1]) in self.prediction_layers
        return None if spare else super().own_name(stored)


class DeepSeekV3(DeepSeekV2):
    defaults: ClassVar = _DEFAULTS | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_mtp_layers": 1,
    }
    aliases: ClassVar = {
        "num_local_experts": "n_routed_experts",
        "num_nextn_predict_layers": "num_mtp_layers",
    }
    supported: ClassVar = _SUPPORTED | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}


def _routing(config: ModelConfig) -> Routing:
    normalize = bool(config.get("norm_topk_prob"))
    scale = float(config.get("routed_scaling_factor", 1))
    routing = Routing(config.num_experts_per_tok, config.scoring_func, normalize, scale)
    if not (leaders := _GROUP_LEADERS[config.topk_method]):
        return routing
    return routing._replace(
        groups=config.n_group, top_groups=config.topk_group, group_leaders=leaders
    )


def _sharpening(config: ModelConfig) -> float:
    """YaRN's factor on the scores, which covers the elements that are not rotated too."""
    rope = config.rope
    strength = rope.get("mscale_all_dim") if rope["rope_type"] != "default" else 0
    return (1 + 0.1 * strength * math.log(max(rope["factor"], 1))) ** 2 if strength else 1.0
