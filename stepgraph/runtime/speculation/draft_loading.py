"""The model that drafts for a target: finding it, checking that it fits, and loading it."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.compile.cache import CompileCache
from stepgraph.config import EngineConfig, checks
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.deepseek import DeepSeekV2
from stepgraph.models.families.deepseek_v4.model import DeepSeekV4
from stepgraph.models.families.deepseek_v4.mtp import DeepSeekV4MTP
from stepgraph.models.families.deepseek_v32 import DeepSeekV32
from stepgraph.models.families.eagle import DraftHead, Eagle, Eagle3, eagle_fields
from stepgraph.models.families.glm4_moe import Glm4MoE
from stepgraph.models.families.llama import Llama
from stepgraph.models.families.mtp import (
    DeepSeekMTP,
    DeepSeekV32MTP,
    Glm4MoEMTP,
    Qwen3NextMTP,
    Qwen35MoEMTP,
    Qwen35MTP,
)
from stepgraph.models.families.qwen3_5 import Qwen35, Qwen35MoE
from stepgraph.models.families.qwen3_next import Qwen3Next
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.quantization.schemes import read_config_with_quantization
from stepgraph.models.registry import architectures_of, build_model, recurrent_layers
from stepgraph.runtime.planning.plan import Plan, make_plan
from stepgraph.runtime.speculation.vocabulary_map import VocabularyMap
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.runtime.weights.loading import load_model, stored_tensors

_MASK_TOKEN_FIELDS = ("pard_token", "ptd_token_id", "mask_token_id")
"""Of PARD, of P-EAGLE's authors, and of the speculators library."""
_SHAREABLE_WEIGHTS = ("embed_tokens.weight", "lm_head.weight")
_ROWS_PER_COMPARISON = 4096
# By the target's class. Subclasses come first.
_TRAILING_MTP_CLASSES = {DeepSeekV32: DeepSeekV32MTP, DeepSeekV2: DeepSeekMTP, Glm4MoE: Glm4MoEMTP}
_QWEN_MTP_CLASSES = {Qwen35MoE: Qwen35MoEMTP, Qwen35: Qwen35MTP, Qwen3Next: Qwen3NextMTP}


@dataclass(frozen=True)
class Draft:
    """A draft model or draft head, with the config, plan and tensors that it is loaded from."""

    method: str
    model: CausalLM
    config: EngineConfig
    plan: Plan
    config_fields: dict[str, Any]
    """Its config.json, before any defaults."""
    tensors: dict[str, Tensor]
    """Memory-mapped from the checkpoint. `load` empties it."""
    mask_token: int | None
    """Only for parallel drafting."""
    vocabulary_map: VocabularyMap | None

    def load(self, target: CausalLM) -> None:
        shared = self._weights_shared_with(target) if isinstance(self.model, DraftHead) else {}
        with _naming_draft_in_errors(self.method, self.config.model):
            load_model(self.model, self.tensors.items(), self.config, self.plan, shared)
        self.tensors.clear()

    def _weights_shared_with(self, target: CausalLM) -> dict[str, nn.Parameter]:
        """The target's embedding and LM head, where the head's checkpoint has none or the same."""
        stored_names = {self.model.map_weight_name(stored): stored for stored in self.tensors}
        shared = {}
        for name in _SHAREABLE_WEIGHTS:
            target_weight = target.get_parameter(name)
            same_shape = target_weight.shape == self.model.get_parameter(name).shape
            stored = None
            if name in stored_names:
                stored = self.model.shard.take(name, self.tensors[stored_names[name]])
            if same_shape and (stored is None or _equal_weights(stored, target_weight)):
                shared[name] = target_weight
        return shared


def find_draft(
    config: EngineConfig, checkpoint: Checkpoint, plan: Plan, target: CausalLM
) -> Draft | None:
    """None if no model drafts. One that does not fit `target` is refused before either loads."""
    speculative = config.speculative_config
    if speculative is None or not speculative.has_model:
        return None
    name = speculative.model or config.model
    with _naming_draft_in_errors(speculative.method or "draft", name):
        # This also checks the other fields against what the plan has chosen.
        speculative = replace(speculative, parallel_drafting=plan.limits.parallel_drafting)
        if speculative.method == "mtp":
            if name != config.model:
                raise ValueError("mtp reads the target's own checkpoint, so leave `model` out")
            draft_checkpoint = checkpoint
            quantization = config.quantization
            quantize_activations = config.quantize_activations
        else:
            draft_checkpoint = Checkpoint(name, speculative.revision, config.hub_access)
            quantization = speculative.quantization
            quantize_activations = speculative.quantize_activations
            if quantize_activations is None and config.quantize_activations is False:
                quantize_activations = False
        draft_config = replace(
            config,
            model=name,
            model_impl="auto",
            speculative_config=None,
            batch_invariant=False,
            quantization=quantization,
            quantize_activations=quantize_activations,
            dtype=str(plan.dtype),
            max_model_len=plan.limits.max_model_len,
        )
        stored_fields = read_config_with_quantization(draft_checkpoint, draft_config.quantization)
        tensors = dict(stored_tensors(draft_checkpoint, config.load_format))
        method = speculative.method or _infer_method(stored_fields, tensors)
        speculative.check_method(method)

        model_class: type[CausalLM] | None = None
        if method == "mtp":
            model_class = _mtp_class(target, tensors)
            fields = plan.model_config.fields
        elif method == "draft_model":
            fields = stored_fields | {"architectures": architectures_of(stored_fields)}
            if "vision_config" in fields:
                fields["language_model_only"] = True  # a drafter reads no images
        else:
            model_class = Eagle3 if method == "eagle3" else Eagle
            fields = eagle_fields(stored_fields, tensors, plan.model_config)
            fields["parallel_drafting"] = speculative.parallel_drafting
        draft_plan = make_plan(draft_config, ModelConfig(fields), model_class)
        mask_token = None
        if speculative.parallel_drafting:
            mask_token = _mask_token(stored_fields, draft_plan)
        vocabulary_map = None
        if speculative.use_heterogeneous_vocab:
            vocabulary_map = _map_vocabularies(config, plan, draft_plan)
        else:
            _check_vocabulary(draft_plan, plan, draft_checkpoint, checkpoint)
        model = build_model(draft_plan.model_class, draft_plan.model_config)
        if not isinstance(model, CausalLM):
            raise ValueError("it is an encoder, which cannot generate")
        if recurrent_layers(model):
            raise ValueError("it has recurrent layers, which only the target may have")
        if isinstance(model, DraftHead):
            _attach_head(model, draft_plan.model_config, target)
    return Draft(
        method=method,
        model=model,
        config=draft_config,
        plan=draft_plan,
        config_fields=stored_fields,
        tensors=tensors,
        mask_token=mask_token,
        vocabulary_map=vocabulary_map,
    )


def _infer_method(fields: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    names = f"{fields.get('architectures')} {fields.get('speculators_model_type')}".lower()
    if "eagle3" in names or "peagle" in names or "draft_vocab_size" in fields:
        return "eagle3"
    if "eagle" in names or "fc.weight" in tensors:
        return "eagle"
    return "draft_model"


def _mtp_class(target: CausalLM, tensors: dict[str, Tensor]) -> type[CausalLM]:
    """With dummy weights there are no `tensors`."""
    head_class: type[CausalLM]
    target_class: type[CausalLM]
    for target_class, head_class in _TRAILING_MTP_CLASSES.items():
        if isinstance(target, target_class) and target.mtp_layers:
            return head_class
    has_mtp_weights = not tensors or any(name.startswith("mtp.") for name in tensors)
    if has_mtp_weights and isinstance(target, DeepSeekV4) and target.has_mtp_layer:
        if tensors and "mtp.0.enorm.weight" not in tensors:
            raise ValueError(
                "its mtp.* weights have no enorm, so they are another kind of drafter, such as "
                'DSpark, which is not supported; use method "ngram", or a draft model'
            )
        return DeepSeekV4MTP
    for target_class, head_class in _QWEN_MTP_CLASSES.items():
        if has_mtp_weights and isinstance(target, target_class):
            return head_class
    raise ValueError(
        "it has no layer for that (the num_nextn_predict_layers of DeepSeek and GLM, or the mtp.* "
        "weights of DeepSeek-V4, Qwen3.5 and Qwen3-Next)"
    )


def _mask_token(fields: dict[str, Any], draft_plan: Plan) -> int:
    for name in _MASK_TOKEN_FIELDS:
        if fields.get(name) is not None:
            return checks.integer(f"its {name}", fields[name], 0, draft_plan.limits.vocab_size - 1)
    raise ValueError(
        f"its config.json names no mask token ({', '.join(_MASK_TOKEN_FIELDS)}), so it was not "
        "trained for parallel_drafting"
    )


def _map_vocabularies(config: EngineConfig, plan: Plan, draft_plan: Plan) -> VocabularyMap:
    """It reads both tokenizers, also with `skip_tokenizer_init`."""
    speculative = config.speculative_config
    assert speculative
    draft_source = replace(
        config, tokenizer=speculative.model, tokenizer_revision=speculative.revision
    )
    cache = CompileCache(config.compilation_config.cache_dir)
    usable_cache = cache if cache.open() else None
    try:
        target = Tokenizer.load(config, usable_cache, plan.architecture)
        draft = Tokenizer.load(draft_source, usable_cache, plan.architecture)
    except ValueError as error:
        cause = str(error).rpartition("; pass ")[0] or error  # that advice would not help
        raise ValueError(f"use_heterogeneous_vocab needs both tokenizers: {cause}") from error
    return VocabularyMap.between(
        target, plan.limits.vocab_size, draft, draft_plan.limits.vocab_size
    )


def _check_vocabulary(
    draft_plan: Plan, target_plan: Plan, draft_checkpoint: Checkpoint, target_checkpoint: Checkpoint
) -> None:
    draft_size = draft_plan.limits.vocab_size
    target_size = target_plan.limits.vocab_size
    is_head = issubclass(draft_plan.model_class, DraftHead)
    advice = "" if is_head else '; set speculative_config["use_heterogeneous_vocab"]=True'
    if draft_size != target_size:
        raise ValueError(
            f"its vocabulary has {draft_size} tokens, and the target's has {target_size}{advice}"
        )
    if is_head:
        return
    paths = [draft_checkpoint.find("tokenizer.json"), target_checkpoint.find("tokenizer.json")]
    distinct_files = {path.read_bytes() for path in paths if path}
    if len(distinct_files) > 1:
        vocabs = [json.loads(file).get("model", {}).get("vocab") for file in distinct_files]
        if vocabs[0] != vocabs[1]:
            raise ValueError(f"its tokenizer.json has another vocabulary than the target's{advice}")


def _attach_head(head: DraftHead, config: ModelConfig, target: CausalLM) -> None:
    """Check that the head fits the target, and have the target output the layers that it reads."""
    forward = DeepSeekV4.forward if isinstance(head, DeepSeekV4MTP) else Llama.forward
    if not isinstance(target, Llama) or type(target).forward is not forward:
        raise ValueError(f"it cannot read the hidden states of {type(target).__name__}")
    expected_size = config.get("target_hidden_size", config.hidden_size)
    target_size = target.norm.size
    if expected_size != target_size:
        raise ValueError(
            f"it reads hidden states of size {expected_size}, and the target's are {target_size}"
        )
    for index in head.target_aux_layers:
        checks.integer("a layer that it reads from the target", index, 0, len(target.layers))
    target.aux_layers = head.target_aux_layers


def _equal_weights(stored: Tensor, loaded: nn.Parameter) -> bool:
    """Compares in chunks, so that `stored` is never on the device whole."""
    if stored.shape != loaded.shape:
        return False
    stored_chunks = stored.split(_ROWS_PER_COMPARISON)
    loaded_chunks = loaded.split(_ROWS_PER_COMPARISON)
    return all(
        torch.equal(stored_chunk.to(loaded_chunk), loaded_chunk)
        for stored_chunk, loaded_chunk in zip(stored_chunks, loaded_chunks, strict=True)
    )


@contextlib.contextmanager
def _naming_draft_in_errors(method: str, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name!r} cannot draft (method {method!r}): {error}") from error
