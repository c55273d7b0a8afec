"""An engine's weights over its life: where they come from, which it lacks, and replacing them."""

import functools
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stepgraph import checks
from stepgraph.assembly.loading import packer_for, read_model_config, stored_tensors
from stepgraph.config import EngineConfig
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.checkpoint import Checkpoint
from stepgraph.models.config import ModelConfig
from stepgraph.models.identity import digest_of, settings_of
from stepgraph.models.linear import PackedWeight
from stepgraph.models.overwriting import Overwriter, Writes
from stepgraph.models.registry import build_model
from stepgraph.models.weights import some_of
from stepgraph.plan import Plan
from stepgraph.runtime.features import Feature
from stepgraph.runtime.requests import Request

_CHANGEABLE = ("model", "revision", "load_format")
_SECTIONS = ("model_config", "load_config")
"""Under which vLLM has those fields."""


class LiveWeights(Feature):
    """The `plan_` methods check and change nothing. `write` then does what they return."""

    def __init__(
        self, model: CausalLM, drafter: CausalLM | None, config: EngineConfig, plan: Plan
    ) -> None:
        self._model, self._drafter, self._plan = model, drafter, plan
        self.source = config
        self._missing: set[str] = set()
        self._pushed: set[str] | None = None
        """Since a level-2 sleep, until the next reload, request or change of source."""
        self._key: bytes | None = None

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
        self._require_same_settings(checkpoint, source)
        writes = self._overwriter.plan(stored_tensors(checkpoint, source.load_format))
        if lacking := self._overwriter.weights - writes.keys():
            raise ValueError(f"{source.model!r} lacks the weight {some_of(lacking)}")
        return {name: write for name, write in writes.items() if name not in kept}, source

    def write(self, writes: Writes, reloaded_from: EngineConfig | None = None) -> None:
        self._key = None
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

    def cache_key(self) -> bytes:
        """All besides its tokens that shapes a block of the KV cache."""
        if self._key is None:
            plan, config = self._plan, self._plan.model_config
            invariant = self.source.batch_invariant and (plan.platform_name, plan.device.type)
            stretched = config.max_model_len > config.get("short_context", config.max_model_len)
            described = (
                settings_of(self._original), sorted(config.rope.items()), stretched, invariant,
                plan.cache_dtype, plan.limits.block_size, plan.limits.lookahead,
            )  # fmt: skip
            saved = map(self._model.get_buffer, sorted(self._overwriter.buffers))
            tensors = [*weights_of(self._model), *saved]
            tensors += weights_of(self._drafter) if self._drafter else []
            self._key = hashlib.sha256(repr(described).encode() + digest_of(tensors)).digest()
        return self._key

    @functools.cached_property
    def _overwriter(self) -> Overwriter:
        return Overwriter(self._model, packer_for(self._plan))

    @functools.cached_property
    def _original(self) -> CausalLM:
        """Without weights, and without what the engine has added."""
        return build_model(self._plan.model_class, self._plan.model_config)

    def _require_same_settings(self, checkpoint: Checkpoint, source: EngineConfig) -> None:
        kind, longest = self._plan.model_class, self._plan.limits.max_model_len
        config = ModelConfig(
            kind.read_config(read_model_config(checkpoint, source)).fields, longest
        )
        if config.get("architectures") != self._plan.model_config.get("architectures"):
            differing = {"architectures"}
        else:
            ours, theirs = self._original, build_model(kind, config)
            differing = {
                name for name, _ in settings_of(ours).items() ^ settings_of(theirs).items()
            }
            tables = zip(ours.named_buffers(), theirs.buffers(), strict=False)
            differing |= {name for (name, x), y in tables if not (x.is_meta or x.equal(y))}
        if differing:
            raise ValueError(
                f"the config of {source.model!r} gives another {some_of(differing)}, and only "
                "weights can change; build a new LLM for it"
            )


def weights_of(model: CausalLM) -> list[Tensor]:
    """The tensors that writing all of its weights fills."""
    packed = (x.tensors()[:3] for x in model.modules() if isinstance(x, PackedWeight))
    return [*model.parameters(), *(x for some in packed for x in some if x is not None)]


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
