"""Granite 4 H: Mamba-2 or attention, then a shared MLP and optional experts, with multipliers."""

from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.config import FULL, ModelConfig
from stepgraph.models.families.granite import GraniteMoE
from stepgraph.models.families.hybrid import RECURRENT, HybridDecoderLayer, layer_types
from stepgraph.models.families.llama import SelfAttention
from stepgraph.models.families.mixtral import MoE
from stepgraph.models.layers.basic import activation
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.mixers import Mamba2Mixer, Mamba2Sizes
from stepgraph.models.layers.rotary import Rotary


class SharedMLP(nn.Module):
    """SwiGLU, whose gate and up projections are one layer in the checkpoint."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_linear = Linear(config.hidden_size, 2 * config.shared_intermediate_size)
        self.activation = activation(config.hidden_act)
        self.output_linear = Linear(config.shared_intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.input_linear(x).chunk(2, dim=-1)
        return self.output_linear(self.activation(gate) * up)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.shared_mlp = SharedMLP(config)
        self.moe = None
        if num_experts := config.get("num_local_experts"):
            routing = Routing(config.num_experts_per_tok)
            self.moe = MoE(config, num_experts, config.intermediate_size, routing)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shared = self.shared_mlp(x)
        return shared if self.moe is None else self.moe(x, batch) + shared


class GraniteMoEHybrid(GraniteMoE):
    defaults: ClassVar = GraniteMoE.defaults | {
        "shared_intermediate_size": 1024,
        "position_embedding_type": None,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_head": "auto",
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
        "time_step_limit": None,
    }
    aliases: ClassVar = {"layers_block_type": "layer_types"}
    renames: ClassVar = {
        ".mamba.": ".mixer.",
        ".shared_mlp.": ".mlp.shared_mlp.",
        ".block_sparse_moe.": ".mlp.moe.",
        ".router.layer.": ".gate.",
        ".router.": ".gate.",
        ".moe.input_linear.weight": ".moe.experts.gate_up_proj",
        ".moe.output_linear.weight": ".moe.experts.down_proj",
    }

    def make_rotary(self, config: ModelConfig) -> Rotary | None:
        has_rope = config.get("position_embedding_type") == "rope"
        return super().make_rotary(config) if has_rope else None

    def decoder_layer(self, config: ModelConfig, layer: int) -> nn.Module:
        usual = [RECURRENT] * config.num_hidden_layers
        layer_type = layer_types(config, usual, (RECURRENT, FULL))[layer]
        block = self.self_attention(config, layer) if layer_type == FULL else _mixer(config)
        make_norm = partial(self.make_norm, config)
        multiplier = config.get("residual_multiplier", 1.0)
        return HybridDecoderLayer(layer_type, block, FeedForward(config), make_norm, multiplier)

    def self_attention(self, config: ModelConfig, layer: int) -> SelfAttention:
        bias = config.get("attention_bias", False)
        scale = config.get("attention_multiplier", 1.0)
        return SelfAttention(config, qkv_bias=bias, output_bias=bias, scale=scale)


def _mixer(config: ModelConfig) -> Mamba2Mixer:
    num_heads = checks.integer("mamba_n_heads", config.mamba_n_heads, 1)
    head_dim = config.mamba_d_head
    if head_dim == "auto":
        head_dim = int(config.mamba_expand * config.hidden_size) // num_heads
    sizes = Mamba2Sizes(
        hidden_size=config.hidden_size,
        num_heads=num_heads,
        head_dim=checks.integer("mamba_d_head", head_dim, 1),
        state_size=config.mamba_d_state,
        num_groups=config.mamba_n_groups,
        norm_groups=1,
        conv_kernel=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
        proj_bias=config.mamba_proj_bias,
        activation=config.hidden_act,
        eps=config.rms_norm_eps,
        time_step_limit=config.get("time_step_limit"),
    )
    return Mamba2Mixer(sizes)
