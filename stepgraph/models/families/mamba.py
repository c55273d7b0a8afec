"""Mamba and Mamba-2: a stack of recurrent layers, each a norm and one mixer."""

from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER, CausalLM, output_head
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.basic import Embedding, RMSNorm
from stepgraph.models.layers.mixers import Mamba2Mixer, Mamba2Sizes, MambaMixer

_DEFAULTS: dict[str, Any] = {
    "layer_norm_epsilon": 1e-5,
    "expand": 2,
    "conv_kernel": 4,
    "use_bias": False,
    "use_conv_bias": True,
    "hidden_act": "silu",
    "residual_in_fp32": True,
    # These models have no positions, but an engine's tables need a length.
    "max_position_embeddings": 2**17,
}


class MixerLayer(nn.Module):
    def __init__(self, config: ModelConfig, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = mixer

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.mixer(self.norm(_as_dtype_of(self.norm, x)), batch)


class Mamba(CausalLM):
    """A relative overrides `mixer`."""

    checkpoint_prefixes = ("backbone.", "model.")
    renames: ClassVar = {"embedding.": "embeddings."}
    supported = PLAIN_DECODER
    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {
        "vocab_size": 50280,
        "hidden_size": 768,
        "intermediate_size": None,
        "num_hidden_layers": 32,
        "state_size": 16,
        "time_step_rank": "auto",
        "tie_word_embeddings": True,
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embeddings = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            MixerLayer(config, self.mixer(config, index))
            for index in range(config.num_hidden_layers)
        )
        self.norm_f = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.lm_head = output_head(self.embeddings, config.get("tie_word_embeddings", False))
        self.residual_in_fp32 = config.get("residual_in_fp32", False)

    def mixer(self, config: ModelConfig, layer: int) -> nn.Module:
        return MambaMixer(config)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embeddings(tokens)
        if self.residual_in_fp32:
            x = x.float()
        for layer in self.layers:
            x = layer(x, batch)
        return self.norm_f(_as_dtype_of(self.norm_f, x))


class Mamba2(Mamba):
    defaults: ClassVar = _DEFAULTS | {
        "vocab_size": 32768,
        "hidden_size": 4096,
        "num_hidden_layers": 64,
        "num_heads": 128,
        "head_dim": 64,
        "state_size": 128,
        "n_groups": 8,
        "time_step_limit": None,
        "tie_word_embeddings": False,
    }

    def mixer(self, config: ModelConfig, layer: int) -> nn.Module:
        sizes = Mamba2Sizes(
            hidden_size=config.hidden_size,
            num_heads=config.num_heads,
            head_dim=config.head_dim,
            state_size=config.state_size,
            num_groups=config.n_groups,
            norm_groups=1,
            conv_kernel=config.conv_kernel,
            conv_bias=config.use_conv_bias,
            proj_bias=config.use_bias,
            activation=config.hidden_act,
            eps=config.layer_norm_epsilon,
            time_step_limit=config.get("time_step_limit"),
        )
        return Mamba2Mixer(sizes)


def _as_dtype_of(norm: RMSNorm, x: Tensor) -> Tensor:
    """A cast that changes nothing would still keep the passes from fusing the norm."""
    return x if x.dtype == norm.weight.dtype else x.to(norm.weight.dtype)
