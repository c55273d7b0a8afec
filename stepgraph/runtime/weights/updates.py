"""Updating an engine's weights in place: `load_weights`, `reload_weights` and `update_config`."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgraph.config import EngineConfig, checks
from stepgraph.models.backbone import Backbone, is_built_in
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.attention import CachedLayer
from stepgraph.models.layers.compressed_attention import CompressedSelfAttention
from stepgraph.models.layers.hyper_connections import HyperConnection, HyperHead
from stepgraph.models.layers.linear import QuantizedWeight
from stepgraph.models.layers.recurrent import RecurrentLayer
from stepgraph.models.layers.sparse_attention import Compressor
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.identity import differing_fields, digest_tensors
from stepgraph.models.loading.overwriting import WeightOverwriter, WeightWrites
from stepgraph.models.loading.weights import format_names
from stepgraph.models.quantization.kv_scales import check_kv_cache_scheme
from stepgraph.models.quantization.schemes import find_scheme, quantization_fields
from stepgraph.runtime.distributed.topology import Group, raise_on_all
from stepgraph.runtime.engine.feature import EngineNotReadyError, Feature
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.request import Request
from stepgraph.runtime.weights.loading import (
    kv_scale_loader_for,
    quantized_loader_for,
    read_model_config,
    stored_tensors,
)

_CHANGEABLE_FIELDS = ("model", "revision", "load_format")
_HAVE_TRAINED_BUFFERS = (
    RecurrentLayer,
    HyperConnection,
    HyperHead,
    Compressor,
    CompressedSelfAttention,
)
"""Their buffers, which stay in float32, are a trainer's parameters."""
_VLLM_SECTIONS = ("model_config", "load_config")
"""vLLM's `update_config` nests those fields under these keys."""
_QUANTIZATION_FIELDS = {"quantization_config", "compression_config"}


class UpdateHistory(NamedTuple):
    """What later updates must know of the earlier ones."""

    source: EngineConfig
    pushed: set[str] | None
    dummy_buffers: set[str]


class WeightUpdater(Feature):
    """Owns the source of the model's weights, the record of missing ones, and their digest.

    An update has two phases, so that a refused one changes nothing: a `plan_` method checks the
    tensors and returns the writes, and `write` runs them.
    """

    def __init__(
        self,
        model: Backbone,
        model_config: ModelConfig,
        config: EngineConfig,
        plan: Plan,
        model_group: Group | None,
    ) -> None:
        """`model_config` is the checkpoint's, with `hf_overrides` and without our defaults."""
        self.model = model
        self.model_config = model_config
        self._plan = plan
        self._model_group = model_group
        self.source = config
        """Its model, revision and load format say what `reload_weights` reads."""
        self._started_on_dummy_weights = config.load_format == "dummy"
        self._missing: set[str] = set()
        self._missing_on_any_rank: set[str] = set()
        """One name from each rank that lacks weights. A step would wait for that rank forever."""
        self._pushed: set[str] | None = None
        """Weights that `load_weights` wrote since a level-2 sleep, which a reload leaves alone.

        The next reload, request or change of source resets it to None.
        """
        self._digest: bytes | None = None
        self.after_write: list[Callable[[], None]] = []

    def before_sleep(self, level: int) -> None:
        names = self._required_names  # builds the overwriter's views before memory is freed
        if level == 2:
            self._missing = self._dummy_buffers | names
            self._pushed = set()

    def require_ready(self) -> None:
        if missing := self._missing or self._missing_on_any_rank:
            raise EngineNotReadyError(
                f"the engine lacks the weight {format_names(missing)}; pass what is "
                "missing to load_weights, or call reload_weights"
            )

    def check(self, request: Request) -> None:
        self._pushed = None

    def agree_on_pushed(self, group: Group | None) -> None:
        """Reset `_pushed` on all ranks if one has: only its own replica sees a request."""
        if group and any(group.all_gather_beside_steps(self._pushed is None)):
            self._pushed = None

    def plan_load(self, pairs: Any) -> WeightWrites:
        """The writes for a caller's (name, tensor) pairs."""
        checked = checked_pairs(pairs)
        if not isinstance(pairs, Collection):
            checked = _require_unmodified(checked)
        return self._overwriter.plan(checked)

    def plan_reload(self, path: Any) -> tuple[WeightWrites, EngineConfig]:
        """The writes for the checkpoint at `path` or the current source, and the new source."""
        if path is None:
            source = self.source
            kept = self._pushed or set()
        else:
            source = replace(self.source, model=path, revision=None)
            kept = set()
        if kept and not self._missing:
            return {}, source
        if source.load_format == "dummy":
            raise ValueError(
                'load_format="dummy" has no weights to read; first call '
                'update_config({"load_config": {"load_format": "auto"}})'
            )
        checkpoint = Checkpoint(source.model, source.revision, source.hub_access)
        self._require_same_model(read_model_config(checkpoint, source), source.model)
        tensors = stored_tensors(checkpoint, source.load_format, self._plan.pooling)
        writes = self._overwriter.plan(tensors, is_whole=True)
        lacking = (self._required_names | self._dummy_buffers) - writes.keys()
        if lacking:
            raise ValueError(f"{source.model!r} lacks the weight {format_names(lacking)}")
        return {name: write for name, write in writes.items() if name not in kept}, source

    def write(self, writes: WeightWrites, reloaded_from: EngineConfig | None = None) -> None:
        """All ranks of the model's group call it."""
        group = self._model_group
        try:
            with raise_on_all(group):
                self._write_own(writes, reloaded_from)
        finally:
            if group:
                names = group.all_gather_beside_steps(next(iter(self._missing), None))
                self._missing_on_any_rank = set(filter(None, names))
        for callback in self.after_write:
            callback()

    def update_source(self, overrides: Any) -> None:
        fields = checks.mapping("overrides", overrides)
        for section in _VLLM_SECTIONS:
            fields |= checks.mapping(section, fields.pop(section, {}))
        fixed = [name for name in fields if name not in _CHANGEABLE_FIELDS]
        if fixed:
            raise ValueError(
                f"{fixed[0]!r} cannot change in a built engine; {', '.join(_CHANGEABLE_FIELDS)} can"
            )
        if None in (fields.get("model", ""), fields.get("load_format", "")):
            raise ValueError("model and load_format cannot be None")
        if "model" in fields:
            fields.setdefault("revision", None)
        self.source = replace(self.source, **fields)
        if "revision" in fields:
            self._pushed = None

    def history(self) -> UpdateHistory:
        return UpdateHistory(self.source, self._pushed, self._dummy_buffers)

    def adopt_history(self, history: UpdateHistory) -> None:
        """For a model whose weights are copied from that of another updater."""
        self.source, self._pushed, self._dummy_buffers = history

    def forget_digest(self) -> None:
        """The caller's own code may have written to the weights."""
        self._digest = None

    def forget_layout(self) -> None:
        """Experts have moved, so the checkpoint's names now stand for other memory."""
        vars(self).pop("_overwriter", None)
        vars(self).pop("_required_names", None)

    def digest(self) -> bytes:
        """Of the weights that the model has now."""
        if self._digest is None:
            self._digest = digest_tensors(checkpoint_tensors(self.model))
        return self._digest

    @functools.cached_property
    def _overwriter(self) -> WeightOverwriter:
        plan = self._plan
        return WeightOverwriter(self.model, quantized_loader_for(plan), kv_scale_loader_for(plan))

    @functools.cached_property
    def _required_names(self) -> frozenset[str]:
        """What a full update must cover."""
        return self._overwriter.parameter_names | {
            name
            for path, module in self.model.named_modules()
            if isinstance(module, _HAVE_TRAINED_BUFFERS)
            for name, _ in module.named_buffers(path, recurse=False)
        }

    @functools.cached_property
    def _dummy_buffers(self) -> set[str]:
        """Those of a checkpoint's buffers, such as a routing table, that no update has written.

        Sleep keeps buffers, so a full update need cover them only while they are dummy ones.
        """
        if not self._started_on_dummy_weights:
            return set()
        return self.model.state_dict().keys() & {
            name
            for path, module in self.model.named_modules()
            if is_built_in(type(module))
            for name, _ in module.named_buffers(path, recurse=False)
        }

    def _write_own(self, writes: WeightWrites, reloaded_from: EngineConfig | None) -> None:
        self._digest = None
        self._missing.update(writes)  # so that a half-written model refuses to run
        for write in writes.values():
            write()
        self._missing.difference_update(writes)
        self._dummy_buffers.difference_update(writes)
        if reloaded_from:
            self.source = reloaded_from
            self._pushed = None
        elif self._pushed is not None:
            self._pushed.update(writes)

    def _require_same_model(self, other: ModelConfig, name: str) -> None:
        differing = differing_fields(self._plan.model_class, self.model_config.fields, other.fields)
        # A quantizer also records how it was run, so the schemes are compared instead.
        differing -= _QUANTIZATION_FIELDS
        scheme = find_scheme(other, self.source.quantization)
        if scheme and not self._plan.quantizes_activations:
            scheme = scheme.weight_only()
        if scheme != self._plan.quantization:
            differing.add("quantization_config")
        if self._plan.cache_dtype == torch.float8_e4m3fn:
            check_kv_cache_scheme(quantization_fields(other))
        if self._can_ignore_max_positions(other):
            differing.discard("max_position_embeddings")
        if differing:
            raise ValueError(
                f"the config of {name!r} gives another {format_names(differing)}, and only "
                "weights can change; build a new LLM for it"
            )

    def _can_ignore_max_positions(self, other: ModelConfig) -> bool:
        """Without RoPE scaling, max_position_embeddings is only a limit."""
        rope = other.rope
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        is_scaled = any(params.get("rope_type") != "default" for params in [rope, *by_layer_type])
        limit = other.get("max_position_embeddings", 0)
        return not is_scaled and limit >= self._plan.limits.max_model_len


def updatable_weights(model: Backbone) -> list[Tensor]:
    """The tensors that a full weight update overwrites, but for small float32 buffers.

    Those are input and KV cache scales, and recurrent layers' A_log, dt_bias and D.
    """
    tensors: list[Tensor] = list(model.parameters())
    for module in model.modules():
        if isinstance(module, QuantizedWeight):
            tensors += [x for x in (module.data, module.scales, module.zeros) if x is not None]
    return tensors


def checkpoint_tensors(model: Backbone) -> list[Tensor]:
    """All that the model took from its checkpoint, in the order of its modules."""
    tensors = updatable_weights(model)
    saved = model.state_dict().keys()
    tensors += [buffer for name, buffer in model.named_buffers() if name in saved]
    for module in model.modules():
        if isinstance(module, QuantizedWeight):
            tensors += [x for x in (module.order, module.input_scale) if x is not None]
        elif isinstance(module, CachedLayer) and module.kv_scales is not None:
            tensors.append(module.kv_scales)
    return tensors


def checked_pairs(pairs: Any) -> Iterator[tuple[str, Tensor]]:
    """Validate a caller's weights: a mapping, or an iterable of (name, tensor) pairs."""
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | Tensor):
        checks.refuse("the weights", "(name, tensor) pairs", pairs)
    if isinstance(pairs, Mapping):
        pairs = pairs.items()
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        name, tensor = pair if is_pair else (None, None)
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            checks.refuse("each weight", "a (name, tensor) pair", pair)
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
            raise ValueError(f"{name} is sharded, sparse or without values; pass the whole tensor")
        yield name, tensor.detach()


def copied_to_host(weights: Any) -> list[tuple[str, Tensor]]:
    """For another process. A view would be pickled with all of its storage."""
    return [(name, tensor.to("cpu", copy=True)) for name, tensor in checked_pairs(weights)]


def _require_unmodified(pairs: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Exhaust a generator, and raise if it changed a tensor after yielding it.

    A trainer's may reuse a buffer, or unmerge an adapter when it ends. Checksums detect that,
    where copies might not fit in memory.
    """
    seen = [
        (name, tensor, tensor.untyped_storage().nbytes(), _checksum(tensor))
        for name, tensor in pairs
    ]
    for name, tensor, size, checksum in seen:
        if tensor.untyped_storage().nbytes() < size or _checksum(tensor) != checksum:
            raise ValueError(
                f"{name} changed after it was yielded. All tensors are checked before any is "
                "written, so pass such tensors one call at a time"
            )
        yield name, tensor


def _checksum(tensor: Tensor) -> int:
    int_dtype = {2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.uint8)
    return int(tensor.view(int_dtype).sum(dtype=int_dtype))
