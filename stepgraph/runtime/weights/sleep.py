"""Giving the device's memory back for a while."""

import contextlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.weights.memory_regions import CardRegion, HostRegion, Region

WEIGHTS, KV_CACHE = TAGS = ("weights", "kv_cache")


class SleepMode(Feature):
    def __init__(self, device: torch.device, cleanup: contextlib.ExitStack) -> None:
        if device.type not in ("cuda", "cpu"):
            raise ValueError(f"enable_sleep_mode cannot work on {device.type}")
        self._device, self.asleep = device, set[str]()
        self.regions: dict[str, Region] = {}
        for tag in TAGS:
            self.regions[tag] = CardRegion(device) if device.type == "cuda" else HostRegion()
            cleanup.callback(self.regions[tag].close)
        self._always_kept: dict[Tensor, bool] = {}
        self._copies: dict[Tensor, Tensor] = {}

    def adopt(
        self, reloadable: Iterable[Tensor], kept: Iterable[Tensor], scratch: Iterable[Tensor]
    ) -> None:
        """No trainer will bring the `kept` ones again, so they wait on the host at any level."""
        self._always_kept = dict.fromkeys(kept, True) | dict.fromkeys(reloadable, False)
        self.regions[WEIGHTS].adopt(self._always_kept)
        self.regions[KV_CACHE].adopt(scratch)

    def sleep(self, level: int) -> None:
        kept = [tensor for tensor, always in self._always_kept.items() if always or level == 1]
        if WEIGHTS in self.asleep:
            self._copies = {x: self._copies[x] for x in kept if x in self._copies}
        else:
            self._copies = {x: x.to("cpu", copy=True) for x in kept}
        self.asleep.update(TAGS)
        for region in self.regions.values():
            region.release()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def wake_up(self, tags: Collection[str]) -> None:
        for tag in (tag for tag in TAGS if tag in tags and tag in self.asleep):
            self.regions[tag].restore()
            for tensor, copy in self._copies.items() if tag == WEIGHTS else ():
                tensor.copy_(copy)
            self.asleep.remove(tag)
        if WEIGHTS not in self.asleep:
            self._copies = {}

    def require_awake(self, tags: Collection[str]) -> None:
        if asleep := [tag for tag in tags if tag in self.asleep]:
            raise RuntimeError(f"the engine is asleep; call wake_up(tags={asleep}) first")

    def require_ready(self) -> None:
        self.require_awake(TAGS)
