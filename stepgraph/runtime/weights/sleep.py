"""Sleep mode: freeing the device memory of the weights and the KV cache until `wake_up`."""

import contextlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from stepgraph.runtime.engine.feature import EngineNotReadyError, Feature
from stepgraph.runtime.weights.memory_regions import CudaRegion, HostRegion, MemoryRegion

WEIGHTS = "weights"
KV_CACHE = "kv_cache"
TAGS = (WEIGHTS, KV_CACHE)


class SleepMode(Feature):
    """Owns a memory region for each tag, and the host copies of the weights during sleep.

    As in vLLM, level 1 offloads the weights to the host and level 2 discards them. Both levels
    discard the KV cache.
    """

    def __init__(self, device: torch.device, cleanup: contextlib.ExitStack) -> None:
        if device.type not in ("cuda", "cpu"):
            raise ValueError(f"enable_sleep_mode cannot work on {device.type}")
        self._device = device
        self.asleep: set[str] = set()
        """The tags whose memory is released."""
        self.regions: dict[str, MemoryRegion] = {}
        for tag in TAGS:
            self.regions[tag] = CudaRegion(device) if device.type == "cuda" else HostRegion()
            cleanup.callback(self.regions[tag].close)
        self._always_offload: dict[Tensor, bool] = {}
        """For each tensor of the weights' region, whether level 2 offloads it too."""
        self._host_copies: dict[Tensor, Tensor] = {}

    def adopt(
        self, reloadable: Iterable[Tensor], kept: Iterable[Tensor], scratch: Iterable[Tensor]
    ) -> None:
        """Move tensors into the regions.

        `reloadable` are discarded at level 2. `kept` are offloaded at both levels, because no
        weight update brings them back. `scratch` are discarded with the KV cache.
        """
        self._always_offload = dict.fromkeys(kept, True) | dict.fromkeys(reloadable, False)
        self.regions[WEIGHTS].adopt(self._always_offload)
        self.regions[KV_CACHE].adopt(scratch)

    def sleep(self, level: int) -> None:
        offloaded = [
            tensor for tensor, always in self._always_offload.items() if always or level == 1
        ]
        if WEIGHTS in self.asleep:  # nothing can be copied now, but level 2 drops some copies
            copies = self._host_copies
            self._host_copies = {tensor: copies[tensor] for tensor in offloaded if tensor in copies}
        else:
            self._host_copies = {tensor: tensor.to("cpu", copy=True) for tensor in offloaded}
        self.asleep.update(TAGS)
        for region in self.regions.values():
            region.release()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def wake_up(self, tags: Collection[str]) -> None:
        for tag in TAGS:
            if tag not in tags or tag not in self.asleep:
                continue
            self.regions[tag].restore()
            if tag == WEIGHTS:
                for tensor, host_copy in self._host_copies.items():
                    tensor.copy_(host_copy)
            self.asleep.remove(tag)
        if WEIGHTS not in self.asleep:
            self._host_copies = {}

    def require_awake(self, tags: Collection[str]) -> None:
        asleep = [tag for tag in tags if tag in self.asleep]
        if asleep:
            raise EngineNotReadyError(f"the engine is asleep; call wake_up(tags={asleep}) first")

    def require_ready(self) -> None:
        self.require_awake(TAGS)
