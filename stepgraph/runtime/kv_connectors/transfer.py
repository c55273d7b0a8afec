"""Moving blocks between the KV cache and a connector, at the right moments of the step loop."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.engine.feature import Feature, Settle
from stepgraph.runtime.kv_connectors.connector import Connector
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Step

_BYTES_AT_ONCE = 2**25


class KVTransfer(Feature):
    """It is the last feature, so that a drafter has filled its part of a block before a save."""

    def __init__(
        self, connector: Connector, cache: KVCache, model_key: Callable[[], bytes], role: str
    ) -> None:
        self._connector, self._cache, self._model_key = connector, cache, model_key
        self._loads, self._saves = role != "kv_producer", role != "kv_consumer"
        self._incoming: list[tuple[bytes, int]] = []
        self._filled: list[tuple[bytes, int]] = []
        self._filling: list[tuple[bytes, int]] = []

    def restore(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> int:
        keys = self._keys(hashes) if self._loads else []
        count = self._connector.claim(keys)
        self._incoming += zip(keys[:count], blocks, strict=False)
        return count

    def offer(self, hashes: Sequence[bytes], blocks: Sequence[int], by_this_step: bool) -> None:
        if self._saves:
            offers = self._filling if by_this_step else self._filled
            offers += zip(self._keys(hashes), blocks, strict=False)

    def before_step(self, step: Step) -> None:
        """Blocks of sequences that have ended or were preempted may be this step's again."""
        self._save(self._filled)
        for keys, index, blocks in self._batches(self._incoming):
            self._connector.load(keys, blocks)
            for layer, part in self._layers(blocks):
                layer[index] = part
        self._incoming.clear()
        self._connector.drop_claims()

    def after_step(self, step: Step) -> None:
        self._save(self._filling)

    def on_idle(self, settle: Settle) -> None:
        self._save(self._filled)

    def on_cache_reset(self) -> None:
        self._incoming, self._filled, self._filling = [], [], []
        self._connector.drop_claims()

    def _keys(self, hashes: Sequence[bytes]) -> list[bytes]:
        model_key = self._model_key()
        return [hashlib.sha256(model_key + digest).digest() for digest in hashes]

    def _save(self, offers: list[tuple[bytes, int]]) -> None:
        """Backwards, so that a prefix's tail is dropped before its head."""
        if not offers:
            return
        latest = dict(reversed(offers))
        offers.clear()
        missing = [pair for pair in latest.items() if not self._connector.refresh(pair[0])]
        for keys, index, blocks in self._batches(missing):
            for layer, part in self._layers(blocks):
                part.copy_(layer[index])
            self._connector.save(keys, blocks)

    def _batches(
        self, pairs: list[tuple[bytes, int]]
    ) -> Iterator[tuple[Sequence[bytes], Tensor, Tensor]]:
        """Keys, their blocks' numbers, and room for their bytes."""
        size, device = self._cache.block_bytes, self._cache.tensors[0].device
        for first in range(0, len(pairs), count := max(1, _BYTES_AT_ONCE // size)):
            keys, blocks = zip(*pairs[first : first + count], strict=True)
            room = torch.empty((len(keys), size), dtype=torch.uint8, device=device)
            yield keys, upload(np.array(blocks), device), room

    def _layers(self, blocks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        layers = [tensor.flatten(1).view(torch.uint8) for tensor in self._cache.tensors]
        return zip(layers, blocks.split([x.shape[1] for x in layers], 1), strict=True)
