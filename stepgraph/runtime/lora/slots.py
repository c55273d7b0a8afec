"""Which adapters are on the device, and which one each request uses."""

import os
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.lora.cache import AdapterCache
from stepgraph.runtime.lora.files import Adapter, AdapterReader
from stepgraph.runtime.lora.layers import Slots, Target
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.scheduler.scheduler import Step

_KEPT_ON_HOST = 16
"""Beyond those in the device's slots and those that requests hold."""


class AdapterSlots(Feature):
    """A slot is overwritten behind the steps in flight, so only running requests hold it."""

    def __init__(self, slots: Slots, targets: Mapping[str, Target], reader: AdapterReader) -> None:
        self._chosen, self._targets = slots.chosen, targets
        self._layers = list({target.layer: None for target in targets.values()})
        self._cache = AdapterCache(reader, slots.count + _KEPT_ON_HOST)
        self._assigned: OrderedDict[int, bytes | None] = OrderedDict.fromkeys(range(slots.count))
        """Each slot's adapter, the least recently used first."""
        self._loaded: list[bytes | None] = [None] * slots.count
        self._in_use = np.full(len(slots.chosen), -1)
        self._on_device = self._in_use.copy()

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self._layers for tensor in layer.buffers()]

    def check(self, request: Request) -> None:
        if request.lora is None:
            return
        try:
            request.feature_state[self] = adapter = self._cache.get(
                os.fspath(request.lora.lora_path)
            )
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot use the adapter {request.lora}: {error}") from None
        if request.salt is not None:
            request.salt = b"adapter:" + adapter.digest + request.salt

    def reserve(self, sequence: Sequence, slot: int) -> bool:
        if (adapter := sequence.request.feature_state.get(self)) is None:
            return True
        holding = [index for index, digest in self._assigned.items() if digest == adapter.digest]
        idle = (index for index in self._assigned if index not in self._in_use)
        if (index := holding[0] if holding else next(idle, None)) is None:
            return False
        self._assigned[index], self._in_use[slot] = adapter.digest, index
        return True

    def admit(self, sequence: Sequence) -> None:
        slot, index = sequence.slot, int(self._in_use[sequence.slot])
        if index >= 0 and self._loaded[index] != self._assigned[index]:
            self._load(index, sequence.request.feature_state[self])
        if self._on_device[slot] != index:
            self._on_device[slot] = -2  # unknown, should an interrupt come now
            self._chosen[slot].fill_(index)
            self._on_device[slot] = index

    def needed_by(self, step: Step) -> bool:
        return bool(self._in_use[step.slots].max() >= 0)

    def release(self, slot: int) -> bool:
        index, self._in_use[slot] = int(self._in_use[slot]), -1
        if index >= 0:
            self._assigned.move_to_end(index)
        return index >= 0 and index not in self._in_use

    def on_cache_reset(self) -> None:
        self._cache.forget_base_weights()

    def _load(self, index: int, adapter: Adapter) -> None:
        self._loaded[index] = None
        for layer in self._layers:
            layer.ranks[index].zero_()
        for name, matrices in adapter.matrices.items():
            self._targets[name].hold(index, *matrices)
        self._loaded[index] = adapter.digest
