"""EAGLE, EAGLE-3 and P-EAGLE: small Llamas that draft from a target's hidden states."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.llama import DecoderLayer, Llama, SelfAttention, norm
from stepgraph.models.layers.linear import Linear, meta_parameter
from stepgraph.models.layers.rotary import Rotary

_AUX_LAYERS_FIELD = "eagle_aux_hidden_state_layer_ids"


class DraftHead(Llama):
    """A drafter that runs on the target model's hidden states.

    Its forward reads `batch.hidden`: what `combine_hidden_states` gave, or its own last output.
    """

    token_ids: Tensor | None = None
    """[draft_vocab_size] the target's token id for each logit, if the vocabularies differ."""
    target_aux_layers: tuple[int, ...] = ()
    """The target's layers whose inputs it needs, as auxiliary hidden states."""

    @property
    def output_size(self) -> int:
        """Of a row of its forward's result."""
        return self.lm_head.shape[1]

    def combine_hidden_states(self, states: Tensor) -> Tensor:
        """From the output of the target's forward to this model's `batch.hidden`."""
        return states


def eagle_fields(
    stated: Mapping[str, Any], weight_names: Collection[str], target: ModelConfig
) -> dict[str, Any]:
    """Normalize the published layouts of EAGLE configs. Some fields show only in the weights."""
    fields = {name: value for name, value in stated.items() if value is not None}
    layer_config = fields.get("transformer_layer_config")
    if layer_config:  # the speculators library's layout
        is_parallel = fields.get("speculators_model_type") == "peagle"
        fields = {"norm_before_residual": not is_parallel} | fields | layer_config

    eagle_config = fields.get("eagle_config") or {}
    if eagle_config.get(_AUX_LAYERS_FIELD):
        # This layout names the layers whose outputs it reads. Those are the next layers' inputs.
        layers = checks.listed(_AUX_LAYERS_FIELD, eagle_config[_AUX_LAYERS_FIELD])
        next_layers = [1 + checks.integer(_AUX_LAYERS_FIELD, index, 0) for index in layers]
        eagle_config = eagle_config | {_AUX_LAYERS_FIELD: next_layers}

    def has_weight(suffix: str) -> bool:
        return any(name.endswith(suffix) for name in weight_names)

    num_layers = target.num_hidden_layers
    defaults = {_AUX_LAYERS_FIELD: [2, num_layers // 2, num_layers - 3]}
    # The stated limit is often just the length that it was trained at.
    max_positions = max(fields.get("max_position_embeddings", 0), target.max_model_len)
    inferred = {
        "fc_bias": has_weight("fc.bias"),
        "qkv_bias": has_weight("q_proj.bias"),
        "output_bias": has_weight("o_proj.bias"),
        "qk_norm": has_weight("q_norm.weight"),
        "maps_tokens": has_weight("d2t"),
        "tie_word_embeddings": False,
        "max_position_embeddings": max_positions,
    }
    return defaults | eagle_config | fields | inferred


def _attention(config: ModelConfig, input_size: int) -> SelfAttention:
    options = {name: config.fields[name] for name in ("qkv_bias", "output_bias", "qk_norm")}
    return SelfAttention(config, input_size=input_size, **options)


class Eagle(DraftHead):
    """EAGLE: `fc` merges a token's embedding with the target's last hidden state."""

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
    """EAGLE-3's first layer, whose attention reads the embedding and hidden state concatenated."""

    def __init__(self, config: ModelConfig, llama_layer: DecoderLayer) -> None:
        super().__init__(config, _attention(config, 2 * config.hidden_size), llama_layer.mlp)
        self.hidden_norm = norm(config, config.hidden_size)
        self.norm_before_residual = config.get("norm_before_residual", False)

    def forward(self, embedded: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        normed = self.hidden_norm(batch.hidden)
        concatenated = torch.cat([self.input_layernorm(embedded), normed], -1)
        x = normed if self.norm_before_residual else batch.hidden
        x = x + self.self_attn(concatenated, rotary, batch)
        return x + self.mlp(self.post_attention_layernorm(x), batch)


class Eagle3(DraftHead):
    """EAGLE-3: `fc` merges several of the target's layers, and the vocabulary may be smaller.

    With `parallel_drafting` it is P-EAGLE, whose masks take `mask_hidden` in place of those layers.
    """

    d2t: Tensor | None  # [draft_vocab_size] added to a draft token id, gives the target's token id

    renames: ClassVar = {"midlayer.": "layers.0."}
    ignored_weights = (*Llama.ignored_weights, "t2d")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.get("use_aux_hidden_state") is False:
            raise ValueError("an EAGLE-3 head with use_aux_hidden_state=false is not supported")
        self.target_aux_layers = tuple(
            checks.listed(_AUX_LAYERS_FIELD, config.get(_AUX_LAYERS_FIELD), 16)
        )
        self.target_size = config.get("target_hidden_size", config.hidden_size)
        aux_size = self.target_size * len(self.target_aux_layers)
        self.input_norm = norm(config, aux_size) if config.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList()
        if config.get("fc_norm"):
            self.fc_norm.extend(norm(config, self.target_size) for _ in self.target_aux_layers)
        self.fc = Linear(aux_size, config.hidden_size)
        self.mask_hidden = meta_parameter(aux_size) if config.get("parallel_drafting") else None
        self.layers[0] = _FirstLayer(config, self.layers[0])  # type: ignore[arg-type]
        self.norm_output = config.get("norm_output", False)

        draft_vocab_size = config.get("draft_vocab_size", config.vocab_size)
        checks.integer("draft_vocab_size", draft_vocab_size, 1, config.vocab_size)
        self.lm_head = Linear(config.hidden_size, draft_vocab_size)
        d2t = None
        if config.maps_tokens or draft_vocab_size < config.vocab_size:
            d2t = torch.empty(draft_vocab_size, device="meta").long()
        self.register_buffer("d2t", d2t)

    def self_attention(self, config: ModelConfig, layer: int) -> nn.Module:
        return _attention(config, config.hidden_size)

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if self.map_weight_name(checkpoint_name) != "mask_hidden":
            yield from super().map_weights(checkpoint_name, tensor)
        elif self.mask_hidden is not None:
            yield "mask_hidden", tensor.flatten()  # it is stored with one or two leading axes

    def finish_loading(self) -> None:
        if self.d2t is not None:
            ids = self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)
            if ids.min() < 0 or ids.max() >= self.embed_tokens.num_embeddings:
                raise ValueError("its d2t leads outside the vocabulary")
            self.token_ids = ids.int()

    def combine_hidden_states(self, states: Tensor) -> Tensor:
        # The target's final hidden state comes first, and is not used.
        return self._combine(states[:, self.target_size :])

    def combined_mask_hidden(self) -> Tensor:
        """[1, hidden_size] `batch.hidden` for a mask."""
        assert self.mask_hidden is not None
        return self._combine(self.mask_hidden[None])

    def _combine(self, aux_states: Tensor) -> Tensor:
        x = self.input_norm(aux_states)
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
