"""Which LoRA adapters are on the device, and which one each request uses."""

import os
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from stepgraph.config.hub import HubAccess
from stepgraph.lora.request import LoRARequest
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.lora.cache import AdapterCache
from stepgraph.runtime.lora.files import Adapter, AdapterReader
from stepgraph.runtime.lora.layers import LoRABuffers, LoRATarget
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.scheduler.step import Step

_EXTRA_CACHED_ADAPTERS = 16
"""Kept in host memory, beyond one for each adapter slot and those that requests hold."""
_NO_ADAPTER = -1
_UNKNOWN = -2


class LoRAManager(Feature):
    """Owns the device's adapter slots, and the map from request slots to them.

    An adapter slot is free once no running request uses it. Steps in flight need not finish
    first, because the copy that overwrites it is queued behind them.
    """

    def __init__(
        self,
        buffers: LoRABuffers,
        targets: Mapping[str, LoRATarget],
        reader: AdapterReader,
        access: HubAccess,
    ) -> None:
        self._targets = targets
        self._layers = list(dict.fromkeys(target.layer for target in targets.values()))
        self._cache = AdapterCache(reader, buffers.max_loras + _EXTRA_CACHED_ADAPTERS, access)
        self._added: dict[int, tuple[LoRARequest, Adapter]] = {}
        """By id. Their requests get these weights, whatever becomes of the files."""
        self._assigned: OrderedDict[int, bytes | None] = OrderedDict.fromkeys(
            range(buffers.max_loras)
        )
        """The digest of the adapter that each adapter slot is for, least recently used first."""
        self._loaded: list[bytes | None] = [None] * buffers.max_loras
        """The digest of the adapter whose weights each adapter slot holds now."""
        self._mapping = np.full(len(buffers.adapter_slots), _NO_ADAPTER)
        """[request slots] the adapter slot of each running request."""
        self._device_mapping = buffers.adapter_slots
        self._last_written = self._mapping.copy()
        """What `_device_mapping` holds, so that unchanged entries are not written again."""

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self._layers for tensor in layer.buffers()]

    def read(self, lora: LoRARequest) -> Adapter:
        """This rank's shard of it, checked."""
        try:
            return self._cache.get(os.fspath(lora.lora_path))
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot use the adapter {lora}: {error}") from None

    def add(self, lora: LoRARequest, adapter: Adapter) -> None:
        self._added[lora.lora_int_id] = lora, adapter

    def remove(self, lora_id: int) -> None:
        self._added.pop(lora_id, None)

    def added(self) -> list[tuple[LoRARequest, Adapter]]:
        return list(self._added.values())

    def check(self, request: Request) -> None:
        if request.lora is None:
            return
        added = self._added.get(request.lora.lora_int_id)
        adapter = added[1] if added and added[0] == request.lora else self.read(request.lora)
        request.feature_state[self] = adapter
        if request.salt is not None:  # adapters must not share prefix cache entries
            request.salt = b"adapter:" + adapter.digest + request.salt

    def reserve(self, sequence: Sequence, slot: int) -> bool:
        adapter = sequence.request.feature_state.get(self)
        if adapter is None:
            return True
        adapter_slot = self._find_adapter_slot(adapter)
        if adapter_slot is None:
            return False
        self._assigned[adapter_slot] = adapter.digest
        self._mapping[slot] = adapter_slot
        return True

    def admit(self, sequence: Sequence) -> None:
        slot = sequence.slot
        adapter_slot = int(self._mapping[slot])
        has_adapter = adapter_slot != _NO_ADAPTER
        if has_adapter and self._loaded[adapter_slot] != self._assigned[adapter_slot]:
            self._load(adapter_slot, sequence.request.feature_state[self])
        if self._last_written[slot] != adapter_slot:
            self._last_written[slot] = _UNKNOWN  # in case an interrupt comes during the write
            self._device_mapping[slot].fill_(adapter_slot)
            self._last_written[slot] = adapter_slot

    def needed_by(self, step: Step) -> bool:
        """Whether any request of the step has an adapter, so that the LoRA variant must run."""
        return bool(self._mapping[step.slots].max() != _NO_ADAPTER)

    def release(self, slot: int) -> bool:
        """Returns whether an adapter slot became free."""
        adapter_slot = int(self._mapping[slot])
        self._mapping[slot] = _NO_ADAPTER
        if adapter_slot == _NO_ADAPTER:
            return False
        self._assigned.move_to_end(adapter_slot)
        return adapter_slot not in self._mapping

    def on_cache_reset(self) -> None:
        self._cache.evict_base_weight_copies()
        for lora_id, (_, adapter) in list(self._added.items()):
            if adapter.copies_base_weights:
                self.remove(lora_id)

    def _find_adapter_slot(self, adapter: Adapter) -> int | None:
        """The adapter's own slot, or else the least recently used free one."""
        for adapter_slot, digest in self._assigned.items():
            if digest == adapter.digest:
                return adapter_slot
        for adapter_slot in self._assigned:
            if adapter_slot not in self._mapping:
                return adapter_slot
        return None

    def _load(self, adapter_slot: int, adapter: Adapter) -> None:
        self._loaded[adapter_slot] = None  # in case an interrupt comes during the copies
        for layer in self._layers:
            layer.ranks[adapter_slot].zero_()
        for name, (lora_a, lora_b) in adapter.matrices.items():
            self._targets[name].load(adapter_slot, lora_a, lora_b)
        self._loaded[adapter_slot] = adapter.digest
