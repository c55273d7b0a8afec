"""The model that drafts for a target: finding it, checking that it fits, and loading it."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.config import EngineConfig, checks
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.deepseek import DeepSeekV2
from stepgraph.models.families.eagle import DraftHead, Eagle, Eagle3, eagle_fields
from stepgraph.models.families.llama import Llama
from stepgraph.models.families.mtp import PredictionLayer
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.quantization.schemes import config_with_scheme
from stepgraph.models.registry import architectures_of, build_model
from stepgraph.runtime.plan import Plan, make_plan
from stepgraph.runtime.weights.loading import load_model, stored_tensors

_SHAREABLE = ("embed_tokens.weight", "lm_head.weight")
_COMPARED_LINES = 4096


@dataclass(frozen=True)
class Draft:
    method: str
    model: CausalLM
    config: EngineConfig
    plan: Plan
    config_fields: dict[str, Any]
    """Its config.json, before any defaults."""
    tensors: dict[str, Tensor]
    """Mapped from the checkpoint, until `load` takes them."""

    def load(self, target: CausalLM) -> None:
        """A head's embedding and output weights are the target's, if it has none or the same."""
        borrowed, own = {}, {self.model.own_name(stored): stored for stored in self.tensors}
        for name in _SHAREABLE if isinstance(self.model, DraftHead) else ():
            theirs = target.get_parameter(name)
            fits = theirs.shape == self.model.get_parameter(name).shape
            stored = self.model.shard.take(name, self.tensors[own[name]]) if name in own else None
            if fits and (stored is None or _same(stored, theirs)):
                borrowed[name] = theirs
        with _blaming(self.method, self.config.model):
            load_model(self.model, self.tensors.items(), self.config, self.plan, borrowed)
        self.tensors.clear()


def find_draft(
    config: EngineConfig, checkpoint: Checkpoint, plan: Plan, target: CausalLM
) -> Draft | None:
    """None if no model drafts. One that does not fit `target` is refused before either loads."""
    asked = config.speculative_config
    if asked is None or not asked.has_model:
        return None
    name = asked.model or config.model
    with _blaming(asked.method or "draft", name):
        if asked.method == "mtp" and name != config.model:
            raise ValueError("mtp reads the target's own checkpoint, so leave `model` out")
        source = checkpoint if asked.method == "mtp" else Checkpoint(name, asked.revision)
        own = replace(
            config, model=name, model_impl="auto", speculative_config=None, batch_invariant=False,
            quantization=config.quantization if asked.method == "mtp" else asked.quantization,
            dtype=str(plan.dtype), max_model_len=plan.limits.max_model_len,
        )  # fmt: skip
        fields = stated = config_with_scheme(source, own.quantization)
        tensors = dict(stored_tensors(source, config.load_format))
        method = asked.method or _method_of(fields, tensors)
        model_class: type[CausalLM] | None = None
        if method == "mtp":
            model_class, fields = _prediction_layer(target), plan.model_config.fields
        elif method != "draft_model":
            model_class = Eagle3 if method == "eagle3" else Eagle
            fields = eagle_fields(fields, tensors, plan.model_config)
        else:
            fields = fields | {"architectures": architectures_of(fields)}
        own_plan = make_plan(own, ModelConfig(fields), model_class)
        _check_vocabulary(own_plan, plan, source, checkpoint)
        model = build_model(own_plan.model_class, own_plan.model_config)
        if isinstance(model, DraftHead):
            _attach(model, own_plan.model_config, target)
    return Draft(method, model, own, own_plan, stated, tensors)


def _method_of(fields: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    named = f"{fields.get('architectures')} {fields.get('speculators_model_type')}".lower()
    if "eagle3" in named or "draft_vocab_size" in fields:
        return "eagle3"
    return "eagle" if "eagle" in named or "fc.weight" in tensors else "draft_model"


def _prediction_layer(target: CausalLM) -> type[CausalLM]:
    if not isinstance(target, DeepSeekV2) or not target.prediction_layers:
        raise ValueError("it has no layer for that (DeepSeek-V3's num_nextn_predict_layers)")
    return PredictionLayer


def _check_vocabulary(own: Plan, plan: Plan, source: Checkpoint, checkpoint: Checkpoint) -> None:
    if (size := own.limits.vocab_size) != plan.limits.vocab_size:
        raise ValueError(
            f"its vocabulary has {size} tokens, and the target's has {plan.limits.vocab_size}"
        )
    if issubclass(own.model_class, DraftHead):
        return
    paths = [x.find("tokenizer.json") for x in (source, checkpoint)]
    files = {path.read_bytes() for path in paths if path}
    if len(files) > 1:
        first, second = (json.loads(file).get("model", {}).get("vocab") for file in files)
        if first != second:
            raise ValueError("its tokenizer.json has another vocabulary than the target's")


def _attach(head: DraftHead, config: ModelConfig, target: CausalLM) -> None:
    if not isinstance(target, Llama) or type(target).forward is not Llama.forward:
        raise ValueError(f"it cannot read the hidden states of {type(target).__name__}")
    needed, size = config.get("target_hidden_size", config.hidden_size), target.norm.size
    if needed != size:
        raise ValueError(f"it reads hidden states of size {needed}, and the target's are {size}")
    for index in head.target_taps:
        checks.integer("a layer that it reads from the target", index, 0, len(target.layers))
    target.taps = head.target_taps


def _same(stored: Tensor, loaded: nn.Parameter) -> bool:
    pairs = zip(stored.split(_COMPARED_LINES), loaded.split(_COMPARED_LINES), strict=False)
    return stored.shape == loaded.shape and all(torch.equal(x.to(y), y) for x, y in pairs)


@contextlib.contextmanager
def _blaming(method: str, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name!r} cannot draft (method {method!r}): {error}") from error
