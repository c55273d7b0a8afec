"""An engine's weights over its life: where they come from, which it lacks, and replacing them."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stepgraph.config import EngineConfig, checks
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.linear import PackedWeight
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.identity import differing_fields, digest_of
from stepgraph.models.loading.overwriting import Overwriter, Writes
from stepgraph.models.loading.weights import some_of
from stepgraph.models.quantization.schemes import find_scheme
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.plan import Plan
from stepgraph.runtime.request import Request
from stepgraph.runtime.weights.loading import packer_for, read_model_config, stored_tensors

_CHANGEABLE = ("model", "revision", "load_format")
_SECTIONS = ("model_config", "load_config")
"""Under which vLLM has those fields."""
_QUANTIZATION_FIELDS = {"quantization_config", "compression_config"}


class WeightUpdater(Feature):
    """The `plan_` methods check and change nothing. `write` then does what they return."""

    def __init__(
        self, model: CausalLM, model_config: ModelConfig, config: EngineConfig, plan: Plan
    ) -> None:
        """`model_config` is the checkpoint's, with `hf_overrides` and without our defaults."""
        self.model = model
        self.model_config = model_config
        self._plan = plan
        self.source = config
        self._missing: set[str] = set()
        self._pushed: set[str] | None = None
        """Since a level-2 sleep, until the next reload, request or change of source."""
        self._digest: bytes | None = None

    def before_sleep(self, level: int) -> None:
        names = self._overwriter.weights  # it takes its views while there is memory
        if level == 2:
            self._missing, self._pushed = set(names), set()

    def require_ready(self) -> None:
        if self._missing:
            raise RuntimeError(
                f"the engine lacks the weight {some_of(self._missing)}; pass what is missing to "
                "load_weights, or call reload_weights"
            )

    def check(self, request: Request) -> None:
        self._pushed = None

    def plan_push(self, pairs: Any) -> Writes:
        checked = checked_pairs(pairs)
        return self._overwriter.plan(
            checked if isinstance(pairs, Collection) else _lasting(checked)
        )

    def plan_reload(self, path: Any) -> tuple[Writes, EngineConfig]:
        """Also returns the source that later reloads will read."""
        source = self.source if path is None else replace(self.source, model=path, revision=None)
        kept = (self._pushed or set()) if path is None else set()
        if kept and not self._missing:
            return {}, source
        if source.load_format == "dummy":
            raise ValueError(
                'load_format="dummy" has no weights to read; first call '
                'update_config({"load_config": {"load_format": "auto"}})'
            )
        checkpoint = Checkpoint(source.model, source.revision)
        self._require_same_model(read_model_config(checkpoint, source), source.model)
        writes = self._overwriter.plan(stored_tensors(checkpoint, source.load_format))
        if lacking := self._overwriter.weights - writes.keys():
            raise ValueError(f"{source.model!r} lacks the weight {some_of(lacking)}")
        return {name: write for name, write in writes.items() if name not in kept}, source

    def write(self, writes: Writes, reloaded_from: EngineConfig | None = None) -> None:
        self._digest = None
        self._missing.update(writes)  # an interrupt must not leave a mixture that runs
        for write in writes.values():
            write()
        self._missing.difference_update(writes)
        if reloaded_from:
            self.source, self._pushed = reloaded_from, None
        elif self._pushed is not None:
            self._pushed.update(writes)

    def update_source(self, overrides: Any) -> None:
        fields = checks.mapping("overrides", overrides)
        for section in _SECTIONS:
            fields |= checks.mapping(section, fields.pop(section, {}))
        for name in fields.keys() - set(_CHANGEABLE):
            raise ValueError(
                f"{name!r} cannot change in a built engine; {', '.join(_CHANGEABLE)} can"
            )
        if None in (fields.get("model", ""), fields.get("load_format", "")):
            raise ValueError("model and load_format cannot be None")
        if "model" in fields:
            fields.setdefault("revision", None)
        self.source = replace(self.source, **fields)
        if "revision" in fields:
            self._pushed = None

    def digest(self) -> bytes:
        """Of the weights that the model has now."""
        if self._digest is None:
            self._digest = digest_of(checkpoint_tensors(self.model))
        return self._digest

    @functools.cached_property
    def _overwriter(self) -> Overwriter:
        return Overwriter(self.model, packer_for(self._plan))

    def _require_same_model(self, other: ModelConfig, name: str) -> None:
        differing = differing_fields(self._plan.model_class, self.model_config.fields, other.fields)
        # A quantizer also records how it was run, so the schemes are compared instead.
        differing -= _QUANTIZATION_FIELDS
        if repr(find_scheme(other, self.source.quantization)) != repr(self._plan.quantization):
            differing.add("quantization_config")
        if self._has_same_positions(other):
            differing.discard("max_position_embeddings")
        if differing:
            raise ValueError(
                f"the config of {name!r} gives another {some_of(differing)}, and only "
                "weights can change; build a new LLM for it"
            )

    def _has_same_positions(self, other: ModelConfig) -> bool:
        """Without RoPE scaling, max_position_embeddings is only a limit."""
        rope = other.rope
        by_layer_type = [x for x in rope.values() if isinstance(x, dict)]
        is_scaled = any(x.get("rope_type") != "default" for x in [rope, *by_layer_type])
        limit = other.get("max_position_embeddings", 0)
        return not is_scaled and limit >= self._plan.limits.max_model_len


def weights_of(model: CausalLM) -> list[Tensor]:
    """The tensors that writing all of its weights fills."""
    packed = (x.tensors()[:3] for x in model.modules() if isinstance(x, PackedWeight))
    return [*model.parameters(), *(x for some in packed for x in some if x is not None)]


def checkpoint_tensors(model: CausalLM) -> list[Tensor]:
    """All that the model took from its checkpoint, in the order of its modules."""
    tensors = weights_of(model)
    saved = model.state_dict().keys()
    tensors += [buffer for name, buffer in model.named_buffers() if name in saved]
    for module in model.modules():
        if isinstance(module, PackedWeight):
            tensors += [x for x in module.tensors()[3:] if x is not None]  # the activation order
    return tensors


def checked_pairs(pairs: Any) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | Tensor):
        checks.refuse("the weights", "(name, tensor) pairs", pairs)
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        name, tensor = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            checks.refuse("each weight", "a (name, tensor) pair", pair)
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
            raise ValueError(f"{name} is sharded, sparse or without values; pass the whole tensor")
        yield name, tensor.detach()


def _lasting(pairs: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A generator may reuse a buffer, or undo a merge when it ends. Copies might not fit."""
    seen = [(name, x, x.untyped_storage().nbytes(), _checksum(x)) for name, x in pairs]
    for name, tensor, size, checksum in seen:
        if tensor.untyped_storage().nbytes() < size or _checksum(tensor) != checksum:
            raise ValueError(
                f"{name} changed after it was yielded. All tensors are checked before any is "
                "written, so pass such tensors one call at a time"
            )
        yield name, tensor


def _checksum(tensor: Tensor) -> int:
    kind = {2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.uint8)
    return int(tensor.view(kind).sum(dtype=kind))
