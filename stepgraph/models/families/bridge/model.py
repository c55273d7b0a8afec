"""A transformers decoder, as a model of ours."""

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

from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.bridge.channel import IMPLEMENTATION, Channel, Paged
from stepgraph.models.families.bridge.rope import fix_rope_frequencies
from stepgraph.models.families.bridge.survey import Survey
from stepgraph.models.families.on_meta import parameters_on_meta
from stepgraph.models.layers.linear import Linear

_OURS = ("quantization_config", "compression_config", "attn_implementation", "auto_map")
"""Fields that transformers must not act on."""
_COMMON = ("vocab_size", "max_position_embeddings")


def implements(architecture: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


class TransformersModel(CausalLM):
    can_be_shared = False
    ignored_weights = ("rotary_emb.inv_freq", ".attention.bias", ".attn.bias", ".masked_bias")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        with _refusing(config), parameters_on_meta():
            self.wrapped = _architecture(config)(_their_config(config))
            if any(weight.ndim > 2 for weight in self.wrapped.parameters()):
                raise ValueError("it has experts or convolutions, and so is no dense decoder")
            head = self.wrapped.get_output_embeddings()
            if type(head) is not nn.Linear:
                raise ValueError("its head is not a linear layer")
            fix_rope_frequencies(self.wrapped, config.max_model_len)
        self.head_path = next(path for path, x in self.wrapped.named_modules() if x is head)
        conversions = get_model_conversion_mapping(self.wrapped)
        self.renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self.lm_head = _like(head)
        # What follows the head is then done to the hidden states, which is right for a factor.
        self.wrapped.set_submodule(self.head_path, nn.Identity())
        for path, module in list(self.wrapped.named_modules()):
            if type(module) is nn.Linear:
                self.wrapped.set_submodule(path, _like(module))
        self.weight_names = frozenset(self.state_dict())

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        with _refusing(config):
            theirs = _their_config(config)
            if (
                getattr(theirs, "is_encoder_decoder", False)
                or theirs.get_text_config() is not theirs
            ):
                raise ValueError("it is more than a decoder of text")
            if getattr(theirs, "attention_chunk_size", None):
                raise ValueError("it attends within chunks (attention_chunk_size), as Llama 4 does")
            if not _architecture(config)._can_set_attn_implementation():
                raise ValueError("it does not use transformers' attention interface")
        fields = config.fields | {name: getattr(theirs, name, None) for name in _COMMON}
        return ModelConfig(fields)

    def own_name(self, stored: str) -> str | None:
        name = self._renamed(stored)
        unwanted = self.wrapped._keys_to_ignore_on_load_unexpected or ()
        spare = stored.endswith(self.ignored_weights) or any(re.search(x, stored) for x in unwanted)
        return None if spare and name not in self.weight_names else name

    def _renamed(self, stored: str) -> str:
        for renaming in self.renamings:
            stored, _ = renaming.rename_source_key(stored)
        if stored.startswith(f"{self.head_path}."):
            return "lm_head" + stored.removeprefix(self.head_path)
        bare = not hasattr(self.wrapped, stored.partition(".")[0])  # saved without its head
        return f"wrapped.{self.wrapped.base_model_prefix}.{stored}" if bare else f"wrapped.{stored}"

    def finish_loading(self) -> None:
        """Give each attention call its layer, and check that nothing else mixes tokens."""
        device, longest = self.lm_head.weight.device, self.config.max_model_len
        tokens = torch.tensor([5, 11, 7, 3], device=device)[:longest] % self.config.vocab_size
        positions = torch.arange(len(tokens), device=device)
        with _refusing(self.config):
            self.wrapped.set_submodule(self.head_path, self.lm_head)
            expected = self._run(tokens, positions, survey := Survey(longest))
            self.wrapped.set_submodule(self.head_path, nn.Identity())
            if cap := getattr(self.wrapped.config, "final_logit_softcapping", None):
                self.logit_softcap, vars(self.wrapped.config)["final_logit_softcapping"] = cap, None

            hidden = self._run(tokens, positions, Survey(longest))
            logits = torch.empty_like(expected)
            self.logits(hidden, logits)
            if not (_close(logits, expected) and self._only_scales_logits(tokens, positions)):
                raise ValueError("it changes its logits after the head")
            backwards = self._run(tokens.flip(0), positions.flip(0), Survey(longest))
            if not _close(backwards.flip(0), hidden, exact=True):
                raise ValueError("it mixes tokens outside attention, or ignores their positions")
            if not _close(self._run(tokens, None, Survey(longest)), hidden, exact=True):
                raise ValueError("its positions do not count from 0")
            if not survey.layers:
                raise ValueError("it never calls transformers' attention interface")
        for module, layer in survey.layers.items():
            module.paged_attention = layer

    def _only_scales_logits(self, tokens: Tensor, positions: Tensor) -> bool:
        """A cap that is far above these tokens' logits shows only on larger ones."""
        outputs = []
        for peak in (1.0, 1024.0):
            self.wrapped.set_submodule(self.head_path, _Rescale(peak))
            outputs.append(self._run(tokens, positions, Survey(self.config.max_model_len)) / peak)
        self.wrapped.set_submodule(self.head_path, nn.Identity())
        return _close(outputs[0], outputs[1].float())

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self._run(tokens, batch.positions, Paged(batch))

    def _run(self, tokens: Tensor, positions: Tensor | None, channel: Channel) -> Tensor:
        inputs = {"input_ids": tokens[None].long()}
        if positions is not None:
            inputs["position_ids"] = positions[None].long()
        output = self.wrapped(**inputs, attention_mask=channel, use_cache=False, return_dict=True)
        return output.logits[0].to(self.lm_head.weight.dtype)


class _Rescale(nn.Module):
    """Takes the head's place, and gives logits whose largest is `peak`."""

    def __init__(self, peak: float) -> None:
        super().__init__()
        self.peak = peak

    def forward(self, x: Tensor) -> Tensor:
        return x / x.abs().max() * self.peak


class _AnyRank(Linear):
    """Passes look for products of two dimensions."""

    def forward(self, x: Tensor) -> Tensor:
        # Under torch.set_default_device, Dynamo cannot trace the method of this name.
        return torch.unflatten(super().forward(x.flatten(0, -2)), 0, x.shape[:-1])


def _like(theirs: nn.Linear) -> Linear:
    ours = _AnyRank(theirs.in_features, theirs.out_features)
    ours.weight, ours.bias = theirs.weight, theirs.bias
    return ours


def _architecture(config: ModelConfig) -> Any:
    name = next(filter(implements, config.architectures))
    if name == "MistralForCausalLM" and config.get("layer_types"):
        name = "MinistralForCausalLM"  # as AutoConfig decides: Mistral's code ignores the field
    return getattr(transformers, name)


def _their_config(config: ModelConfig) -> Any:
    fields = {k: v for k, v in config.fields.items() if k not in _OURS and not k.startswith("_")}
    fields.pop("model_type", None)  # the class says it
    theirs = _architecture(config).config_class(**copy.deepcopy(fields))
    theirs._attn_implementation = IMPLEMENTATION
    return theirs


def _close(ours: Tensor, theirs: Tensor, exact: bool = False) -> bool:
    tolerance = max(1e-4, torch.finfo(ours.dtype).eps * (0.25 if exact else 4))
    return bool((ours.float() - theirs).norm() <= tolerance * theirs.float().norm())


@contextlib.contextmanager
def _refusing(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever the model's own code makes of our inputs
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{config.architectures[0]} cannot run through transformers' code: {cause}. "
            "You can add a class for it with stepgraph.register_model"
        ) from error
