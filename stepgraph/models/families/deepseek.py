"""DeepSeek-V2 and V3: MLA, and MoE with grouped routing and shared experts."""

from typing import ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.llama import SHARED_DEFAULTS, GatedMLP, Llama
from stepgraph.models.families.mixtral import MoE
from stepgraph.models.layers.attention import MLAAttention, split_heads
from stepgraph.models.layers.basic import RMSNorm
from stepgraph.models.layers.linear import Linear, MergedLinear
from stepgraph.models.layers.rotary import Rotary, yarn_mscale

_LATENT_NORM_EPS = 1e-6
# By topk_method: how many of a group's best experts make up its score. 0 means no groups.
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
# them from the architecture. Only values on which the two agree are supported.
_SUPPORTED = {**PLAIN_DECODER, "attention_bias": (False,), "moe_layer_freq": (1,)}


class SelfAttention(nn.Module):
    """MLA's projections. The attention op applies `kv_a_layernorm`, RoPE and `kv_b_proj`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        num_heads = config.num_attention_heads
        q_rank = config.get("q_lora_rank")
        kv_rank = config.kv_lora_rank
        rope_dim = config.qk_rope_head_dim
        nope_dim = config.qk_nope_head_dim
        self.head_dim = nope_dim + rope_dim
        self.interleaved = bool(config.rope_interleave)

        q_size = num_heads * self.head_dim
        parts = {"q_a_proj": q_rank} if q_rank else {"q_proj": q_size}
        parts["kv_a_proj_with_mqa"] = kv_rank + rope_dim
        self.in_proj = MergedLinear(config.hidden_size, parts)
        self.q_a_layernorm = RMSNorm(q_rank, _LATENT_NORM_EPS) if q_rank else nn.Identity()
        self.q_b_proj = Linear(q_rank, q_size) if q_rank else nn.Identity()
        self.kv_a_layernorm = RMSNorm(kv_rank, _LATENT_NORM_EPS)
        self.kv_b_proj = Linear(kv_rank, num_heads * (nope_dim + config.v_head_dim), packable=False)
        self.kv_b_proj.supports_lora = False
        scale = self.head_dim**-0.5 * _yarn_score_scale(config)
        self.attention = MLAAttention(num_heads, kv_rank, rope_dim, scale)
        self.o_proj = Linear(num_heads * config.v_head_dim, config.hidden_size)

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        query, compressed_kv = self.in_proj(x)
        query = split_heads(self.q_b_proj(self.q_a_layernorm(query)), self.head_dim)
        return self.o_proj(self.attention(query, compressed_kv, self.mla_params(rotary), batch))

    def mla_params(self, rotary: Rotary) -> MLAParams:
        return MLAParams(
            gain=self.kv_a_layernorm.weight,
            eps=_LATENT_NORM_EPS,
            table=rotary.table,
            interleaved=self.interleaved,
            expansion=self.kv_b_proj.weight,
        )


class DeepSeekMoE(MoE):
    """Routed experts, plus shared experts that every token goes through."""

    def __init__(self, config: ModelConfig, bias: bool) -> None:
        super().__init__(
            config,
            num_experts=config.n_routed_experts,
            intermediate_size=config.moe_intermediate_size,
            routing=_routing(config),
            correction_bias=config.topk_method == "noaux_tc",
            float32_logits=True,
        )
        shared_size = config.get("n_shared_experts", 0) * config.moe_intermediate_size
        self.shared_experts = GatedMLP(config, shared_size, bias) if shared_size else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        routed = super().forward(x, batch)
        return routed if self.shared_experts is None else routed + self.shared_experts(x, batch)


class WithTrailingMTP(Llama):
    """A model whose checkpoint numbers its MTP layers after the last decoder layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        count = checks.integer("num_nextn_predict_layers", config.get("num_mtp_layers", 0), 0)
        self.mtp_layers = list(range(len(self.layers), len(self.layers) + count))

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        """Skip the MTP layers. Only drafting uses them."""
        if any(checkpoint_name.startswith(f"model.layers.{x}.") for x in self.mtp_layers):
            return None
        return super().map_weight_name(checkpoint_name)


class DeepSeekV2(WithTrailingMTP):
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
        return DeepSeekMoE(config, bias)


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
    leaders = _GROUP_LEADERS[config.topk_method]
    if not leaders:
        return routing
    return routing._replace(
        groups=config.n_group, top_groups=config.topk_group, group_leaders=leaders
    )


def _yarn_score_scale(config: ModelConfig) -> float:
    """YaRN's factor on attention scores. Unlike the RoPE table's, it covers the NoPE part too."""
    rope = config.rope
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return yarn_mscale(rope["factor"], rope["mscale_all_dim"]) ** 2
