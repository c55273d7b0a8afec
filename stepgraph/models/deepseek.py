"""DeepSeek-V2 and V3: latent attention, and experts in groups beside shared ones."""

import math
import re
from typing import ClassVar

from torch import Tensor, nn

from stepgraph import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.twins.experts import Routing
from stepgraph.kernels.twins.latent_attention import Latent
from stepgraph.models.attention import LatentAttention, split_heads
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers import RMSNorm
from stepgraph.models.linear import Linear, MergedLinear
from stepgraph.models.llama import GatedMLP, Llama
from stepgraph.models.mixtral import SparseMLP
from stepgraph.models.rotary import Rotary

_INNER_EPS = 1e-6
_GROUP_LEADERS = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.get("attention_bias"):
            raise ValueError("attention_bias is not supported with latent attention")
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
    def __init__(self, config: ModelConfig) -> None:
        inner, shared = config.moe_intermediate_size, config.get("n_shared_experts", 0)
        corrected = config.topk_method == "noaux_tc"
        super().__init__(config, config.n_routed_experts, inner, _routing(config), corrected)
        self.shared_experts = GatedMLP(config, shared * inner) if shared else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        routed = super().forward(x, batch)
        return routed if self.shared_experts is None else routed + self.shared_experts(x, batch)


class DeepSeekV2(Llama):
    defaults: ClassVar = {
        "scoring_func": "softmax",
        "topk_method": "greedy",
        "rope_interleave": True,
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        count = config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 0))
        self.prediction_layers = list(range(len(self.layers), len(self.layers) + count))

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """`Llama` builds its RoPE table for `head_dim`."""
        rotated = ModelConfig(config.fields | {"head_dim": config.qk_rope_head_dim})
        return super().read_config(rotated)

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return SelfAttention(config)

    def mlp(self, config: ModelConfig, layer: int) -> nn.Module:
        late = layer >= config.get("first_k_dense_replace", 0)
        sparse = (
            late
            and layer % checks.integer("moe_layer_freq", config.get("moe_layer_freq", 1), 1) == 0
        )
        return WithSharedExperts(config) if sparse else GatedMLP(config)

    def own_name(self, stored: str) -> str | None:
        """Layers past the last predict further tokens, which plain decoding does not need."""
        found = re.match(r"model\.layers\.(\d+)\.", stored)
        spare = found and int(found[1]) in self.prediction_layers
        return None if spare else super().own_name(stored)


class DeepSeekV3(DeepSeekV2):
    defaults: ClassVar = DeepSeekV2.defaults | {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
    }


def _routing(config: ModelConfig) -> Routing:
    if config.topk_method not in _GROUP_LEADERS:
        known = ", ".join(_GROUP_LEADERS)
        raise ValueError(f"topk_method {config.topk_method!r} is not supported; known: {known}")
    normalize = bool(config.get("norm_topk_prob"))
    if normalize and config.scoring_func == "softmax":
        raise ValueError(
            "norm_topk_prob with softmax routing is not supported: DeepSeek's code and "
            "transformers give it different meanings"
        )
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
