"""A `CausalLM` that wraps a transformers decoder."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.bridge.attention import (
    IMPLEMENTATION,
    AttentionHandler,
    PagedAttentionHandler,
)
from stepgraph.models.families.bridge.probe import AttentionProbe
from stepgraph.models.families.bridge.rope import fix_rope_frequencies
from stepgraph.models.families.on_meta import parameters_on_meta
from stepgraph.models.layers.linear import Linear

_HIDDEN_FROM_HF = ("quantization_config", "compression_config", "attn_implementation", "auto_map")
"""Fields that transformers must not act on."""
_ENGINE_FIELDS = ("vocab_size", "max_position_embeddings")


def implements(architecture: str) -> bool:
    return architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


class TransformersModel(CausalLM):
    """Owns a transformers model whose linear layers, attention and head are replaced by ours."""

    supports_sharding = False
    ignored_weights = ("rotary_emb.inv_freq", ".attention.bias", ".attn.bias", ".masked_bias")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        with _as_unsupported(config), parameters_on_meta():
            self.wrapped = _hf_model_class(config)(_hf_config(config))
            if any(weight.ndim > 2 for weight in self.wrapped.parameters()):
                raise ValueError("it has experts or convolutions, and so is no dense decoder")
            head = self.wrapped.get_output_embeddings()
            if type(head) is not nn.Linear:
                raise ValueError("its head is not a linear layer")
            fix_rope_frequencies(self.wrapped, config.max_model_len)
        self.head_path = next(path for path, x in self.wrapped.named_modules() if x is head)
        conversions = get_model_conversion_mapping(self.wrapped)
        self.renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self.lm_head = _convert_linear(head)
        # Without its head, the model returns hidden states. Whatever it does to its logits is then
        # done to those, which is correct only for scaling. `finish_loading` checks that.
        self.wrapped.set_submodule(self.head_path, nn.Identity())
        for path, module in list(self.wrapped.named_modules()):
            if type(module) is nn.Linear:
                self.wrapped.set_submodule(path, _convert_linear(module))
        self.weight_names = frozenset(self.state_dict())
        self.runs_base_model = False

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        with _as_unsupported(config):
            hf_config = _hf_config(config)
            is_encoder_decoder = getattr(hf_config, "is_encoder_decoder", False)
            if is_encoder_decoder or hf_config.get_text_config() is not hf_config:
                raise ValueError("it is more than a decoder of text")
            has_masked_lm = hf_config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
            if has_masked_lm and not getattr(hf_config, "is_decoder", False):
                raise ValueError("it is an encoder, whose attention is not causal")
            if getattr(hf_config, "attention_chunk_size", None):
                raise ValueError("it attends within chunks (attention_chunk_size), as Llama 4 does")
            if not _hf_model_class(config)._can_set_attn_implementation():
                raise ValueError("it does not use transformers' attention interface")
        fields = config.fields | {name: getattr(hf_config, name, None) for name in _ENGINE_FIELDS}
        return ModelConfig(fields)

    def skip_lm_head(self) -> None:
        super().skip_lm_head()
        self.runs_base_model = True

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        name = self._rename(checkpoint_name)
        if name in self.weight_names:
            return name
        if checkpoint_name.endswith(self.ignored_weights):
            return None
        ignored_patterns = self.wrapped._keys_to_ignore_on_load_unexpected or ()
        if any(re.search(pattern, checkpoint_name) for pattern in ignored_patterns):
            return None
        return name

    def _rename(self, name: str) -> str:
        for renaming in self.renamings:
            name, _ = renaming.rename_source_key(name)
        if name.startswith(f"{self.head_path}."):
            return "lm_head" + name.removeprefix(self.head_path)
        if hasattr(self.wrapped, name.partition(".")[0]):
            return f"wrapped.{name}"
        # The checkpoint was saved from the base model, without the head.
        return f"wrapped.{self.wrapped.base_model_prefix}.{name}"

    def finish_loading(self) -> None:
        """Run a few tokens to create the attention layers, and to check that the model can run."""
        device = self.lm_head.weight.device
        tokens = torch.tensor([5, 11, 7, 3], device=device) % self.config.vocab_size
        tokens = tokens[: self.config.max_model_len]
        positions = torch.arange(len(tokens), device=device)
        probe = AttentionProbe(self.config.max_model_len)
        with _as_unsupported(self.config):
            self.wrapped.set_submodule(self.head_path, self.lm_head)
            expected = self._run(tokens, positions, probe)
            self.wrapped.set_submodule(self.head_path, nn.Identity())
            softcap = getattr(self.wrapped.config, "final_logit_softcapping", None)
            if softcap:  # `logits` applies it from now on
                self.logit_softcap = softcap
                vars(self.wrapped.config)["final_logit_softcapping"] = None

            hidden = self._run_probe(tokens, positions)
            logits = torch.empty_like(expected)
            self.logits(hidden, logits)
            if not (_close(logits, expected) and self._only_scales_logits(tokens, positions)):
                raise ValueError("it changes its logits after the head")
            reversed_hidden = self._run_probe(tokens.flip(0), positions.flip(0))
            if not _close(reversed_hidden.flip(0), hidden, exact=True):
                raise ValueError("it mixes tokens outside attention, or ignores their positions")
            if not _close(self._run_probe(tokens, None), hidden, exact=True):
                raise ValueError("its positions do not count from 0")
            if not probe.layers:
                raise ValueError("it never calls transformers' attention interface")
        for module, layer in probe.layers.items():
            module.paged_attention = layer

    def _only_scales_logits(self, tokens: Tensor, positions: Tensor) -> bool:
        """Compare small logits with large ones, since a high cap shows only on large ones."""
        outputs = []
        for max_logit in (1.0, 1024.0):
            self.wrapped.set_submodule(self.head_path, _Rescale(max_logit))
            outputs.append(self._run_probe(tokens, positions) / max_logit)
        self.wrapped.set_submodule(self.head_path, nn.Identity())
        return _close(outputs[0], outputs[1].float())

    def _run_probe(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        return self._run(tokens, positions, AttentionProbe(self.config.max_model_len))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        handler = PagedAttentionHandler(batch)
        if self.runs_base_model:
            output = _call(self.wrapped.base_model, tokens, batch.positions, handler)
            return output.last_hidden_state[0].to(self.lm_head.weight.dtype)
        return self._run(tokens, batch.positions, handler)

    def _run(self, tokens: Tensor, positions: Tensor | None, handler: AttentionHandler) -> Tensor:
        output = _call(self.wrapped, tokens, positions, handler)
        return output.logits[0].to(self.lm_head.weight.dtype)


def _call(
    module: nn.Module, tokens: Tensor, positions: Tensor | None, handler: AttentionHandler
) -> Any:
    inputs = {"input_ids": tokens[None].long()}
    if positions is not None:
        inputs["position_ids"] = positions[None].long()
    return module(**inputs, attention_mask=handler, use_cache=False, return_dict=True)


class _Rescale(nn.Module):
    """Replaces the head, and returns logits whose largest magnitude is `max_logit`."""

    def __init__(self, max_logit: float) -> None:
        super().__init__()
        self.max_logit = max_logit

    def forward(self, x: Tensor) -> Tensor:
        return x / x.abs().max() * self.max_logit


class _FlatteningLinear(Linear):
    """Flattens its input to two dimensions, which is the form that the fusion passes match."""

    def forward(self, x: Tensor) -> Tensor:
        # Under torch.set_default_device, Dynamo cannot trace the `unflatten` method.
        return torch.unflatten(super().forward(x.flatten(0, -2)), 0, x.shape[:-1])


def _convert_linear(hf_linear: nn.Linear) -> Linear:
    linear = _FlatteningLinear(hf_linear.in_features, hf_linear.out_features)
    linear.weight = hf_linear.weight
    linear.bias = hf_linear.bias
    return linear


def _hf_model_class(config: ModelConfig) -> Any:
    name = next(filter(implements, config.architectures))
    if name == "MistralForCausalLM" and config.get("layer_types"):
        name = "MinistralForCausalLM"  # as AutoConfig decides: Mistral's code ignores the field
    return getattr(transformers, name)


def _hf_config(config: ModelConfig) -> Any:
    fields = {
        name: value
        for name, value in config.fields.items()
        if name not in _HIDDEN_FROM_HF and not name.startswith("_")
    }
    fields.pop("model_type", None)  # the config class sets it
    hf_config = _hf_model_class(config).config_class(**copy.deepcopy(fields))
    hf_config._attn_implementation = IMPLEMENTATION
    return hf_config


def _close(actual: Tensor, expected: Tensor, exact: bool = False) -> bool:
    tolerance = max(1e-4, torch.finfo(actual.dtype).eps * (0.25 if exact else 4))
    return bool((actual.float() - expected).norm() <= tolerance * expected.float().norm())


@contextlib.contextmanager
def _as_unsupported(config: ModelConfig) -> Iterator[None]:
    """Turn any error but running out of memory into a ValueError that names the architecture."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's code may raise anything on our inputs
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{config.architectures[0]} cannot run through transformers' code: {cause}. "
            "You can add a class for it with stepgraph.register_model"
        ) from error
