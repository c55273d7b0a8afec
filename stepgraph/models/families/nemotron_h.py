"""Nemotron-H: each layer is one of Mamba-2, attention without RoPE, an MLP, or ungated experts."""

from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import FULL, ModelConfig
from stepgraph.models.families.hybrid import RECURRENT, layer_types
from stepgraph.models.families.llama import SelfAttention
from stepgraph.models.families.mamba import Mamba
from stepgraph.models.layers.basic import activation
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.mixers import Mamba2Mixer, Mamba2Sizes
from stepgraph.models.layers.moe import Experts, Router

_LAYER_TYPES = {"M": RECURRENT, "E": "moe", "*": FULL, "-": "mlp"}


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, intermediate_size: int) -> None:
        super().__init__()
        self.up_proj = Linear(config.hidden_size, intermediate_size, bias=config.mlp_bias)
        self.activation = activation(config.mlp_hidden_act, "mlp_hidden_act")
        self.down_proj = Linear(intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(x)))


class MoE(nn.Module):
    """DeepSeek-V3's routing, and a shared expert."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        num_experts = config.n_routed_experts
        routing = Routing(
            config.num_experts_per_tok,
            scoring="sigmoid",
            normalize=config.norm_topk_prob,
            scale=float(config.routed_scaling_factor),
            groups=config.n_group,
            top_groups=config.topk_group,
            group_leaders=2,
        )
        self.gate = Router(size, num_experts, corrected=True, float32=True)
        inner = config.moe_intermediate_size
        self.experts = Experts(
            num_experts, size, inner, routing, config.mlp_hidden_act, gated=False
        )
        self.shared_experts = MLP(config, config.moe_shared_expert_intermediate_size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shared = self.shared_experts(x, batch)
        return self.experts(x, self.gate, batch) + shared


class AttentionMixer(SelfAttention):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        return super().forward(x, None, batch)


class NemotronH(Mamba):
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "residual_in_fp32": False,
        "tie_word_embeddings": False,
        "layers_block_type": None,
        "hybrid_override_pattern": "ME*-",
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 21504,
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "mamba_hidden_act": "silu",
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "time_step_limit": None,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
    }
    aliases: ClassVar = {
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    }
    supported: ClassVar = {**PLAIN_DECODER, "moe_latent_size": (None,)}

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """The layers' types, as a list or as a pattern, also say how many there are."""
        # The first releases' name for head_dim. transformers reads only the new one, so that wins.
        old = {"head_dim": config.attention_head_dim} if config.get("attention_head_dim") else {}
        config = super().read_config(ModelConfig(old | config.fields))
        if config.get("layers_block_type") is None:
            types = [_LAYER_TYPES.get(x, x) for x in str(config.hybrid_override_pattern)]
        else:
            types = checks.listed("layers_block_type", config.layers_block_type)
        return ModelConfig(config.fields | {"layer_types": types, "num_hidden_layers": len(types)})

    def mixer(self, config: ModelConfig, layer: int) -> nn.Module:
        layer_type = layer_types(config, (), tuple(_LAYER_TYPES.values()))[layer]
        if layer_type == FULL:
            return AttentionMixer(config)
        if layer_type == "moe":
            return MoE(config)
        if layer_type == "mlp":
            return MLP(config, config.intermediate_size)
        sizes = Mamba2Sizes(
            hidden_size=config.hidden_size,
            num_heads=config.mamba_num_heads,
            head_dim=config.mamba_head_dim,
            state_size=config.ssm_state_size,
            num_groups=config.n_groups,
            norm_groups=config.n_groups,
            conv_kernel=config.conv_kernel,
            conv_bias=config.use_conv_bias,
            proj_bias=config.use_bias,
            activation=config.mamba_hidden_act,
            eps=config.layer_norm_epsilon,
            time_step_limit=config.get("time_step_limit"),
        )
        return Mamba2Mixer(sizes)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        if checkpoint_name.startswith("mtp."):
            return None
        return super().map_weight_name(checkpoint_name)
