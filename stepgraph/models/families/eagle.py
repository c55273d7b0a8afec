"""EAGLE and EAGLE-3: small Llamas that draft from a target's hidden states."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.llama import DecoderLayer, Llama, SelfAttention, norm
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.rotary import Rotary

_TAPS = "eagle_aux_hidden_state_layer_ids"


class DraftHead(Llama):
    """Its forward reads `batch.hidden`: what `absorb` made, or its own last result."""

    token_ids: Tensor | None = None
    """Of its logits, if it has them for only some of the target's tokens."""
    target_taps: tuple[int, ...] = ()
    """The target's layers whose inputs it needs."""

    def absorb(self, states: Tensor) -> Tensor:
        """From what the target's forward returns."""
        return states


def eagle_fields(
    stated: Mapping[str, Any], names: Collection[str], target: ModelConfig
) -> dict[str, Any]:
    """One layout from the configs that are published, which leave some things to the weights."""
    fields = {name: x for name, x in stated.items() if x is not None}
    if layer := fields.get("transformer_layer_config"):  # the speculators library's
        fields = {"norm_before_residual": True} | fields | layer
    if (extra := fields.get("eagle_config") or {}).get(_TAPS):  # it counts outputs, not inputs
        outputs = checks.listed(_TAPS, extra[_TAPS])
        extra = extra | {_TAPS: [1 + checks.integer(_TAPS, index, 0) for index in outputs]}
    layers, longest = target.num_hidden_layers, fields.get("max_position_embeddings", 0)

    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in names)

    found = {
        "fc_bias": has("fc.bias"),
        "qkv_bias": has("q_proj.bias"),
        "output_bias": has("o_proj.bias"),
        "qk_norm": has("q_norm.weight"),
        "maps_tokens": has("d2t"),
        "tie_word_embeddings": False,
        "max_position_embeddings": max(longest, target.max_model_len),  # often a training length
    }
    return {_TAPS: [2, layers // 2, layers - 3]} | extra | fields | found


def _attention(config: ModelConfig, inputs: int) -> SelfAttention:
    options = {name: config.fields[name] for name in ("qkv_bias", "output_bias", "qk_norm")}
    return SelfAttention(config, inputs=inputs, **options)


class Eagle(DraftHead):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.fc = Linear(2 * config.hidden_size, config.hidden_size, config.fc_bias)
        self.layers[0].input_layernorm = nn.Identity()
        del self.norm

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return _attention(config, config.hidden_size)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        assert batch.hidden is not None
        x = self.fc(torch.cat([self.embed_tokens(tokens), batch.hidden], -1))
        for layer in self.layers:
            x = layer(x, self.rotary, batch)
        return x


class _FirstLayer(DecoderLayer):
    """Attends from the token and the hidden state, side by side."""

    def __init__(self, config: ModelConfig, plain: DecoderLayer) -> None:
        super().__init__(config, _attention(config, 2 * config.hidden_size), plain.mlp)
        self.hidden_norm = norm(config, config.hidden_size)
        self.norm_before_residual = config.get("norm_before_residual", False)

    def forward(self, embedded: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        normed = self.hidden_norm(batch.hidden)
        both = torch.cat([self.input_layernorm(embedded), normed], -1)
        x = normed if self.norm_before_residual else batch.hidden
        x = x + self.self_attn(both, rotary, batch)
        return x + self.mlp(self.post_attention_layernorm(x), batch)


class Eagle3(DraftHead):
    d2t: Tensor | None  # from each logit's index to its token's id

    renames: ClassVar = {"midlayer.": "layers.0."}
    ignored_weights = (*Llama.ignored_weights, "t2d")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.get("use_aux_hidden_state") is False:
            raise ValueError("an EAGLE-3 head with use_aux_hidden_state=false is not supported")
        self.target_taps = tuple(checks.listed(_TAPS, config.get(_TAPS), 16))
        self.target_size = config.get("target_hidden_size", config.hidden_size)
        joined = self.target_size * len(self.target_taps)
        self.input_norm = norm(config, joined) if config.get("norm_before_fc") else nn.Identity()
        apart = [norm(config, self.target_size) for _ in self.target_taps if config.get("fc_norm")]
        self.fc_norm, self.fc = nn.ModuleList(apart), Linear(joined, config.hidden_size)
        self.layers[0] = _FirstLayer(config, self.layers[0])  # type: ignore[arg-type]
        self.norm_output = config.get("norm_output", False)

        size = config.get("draft_vocab_size", config.vocab_size)
        checks.integer("draft_vocab_size", size, 1, config.vocab_size)
        self.lm_head = Linear(config.hidden_size, size)
        maps = config.maps_tokens or size < config.vocab_size
        self.register_buffer("d2t", torch.empty(size, device="meta").long() if maps else None)

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return _attention(config, config.hidden_size)

    def finish_loading(self) -> None:
        if self.d2t is not None:
            ids = self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)
            if ids.min() < 0 or ids.max() >= self.embed_tokens.entries:
                raise ValueError("its d2t leads outside the vocabulary")
            self.token_ids = ids.int()

    def absorb(self, states: Tensor) -> Tensor:
        x = self.input_norm(states[:, self.target_size :])
        if self.fc_norm:
            parts = zip(self.fc_norm, x.split(self.target_size, -1), strict=True)
            x = torch.cat([normalize(part) for normalize, part in parts], -1)
        return self.fc(x)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, self.rotary, batch)
        return self.norm(x) if self.norm_output else x

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        super().logits(hidden if self.norm_output else self.norm(hidden), out)
