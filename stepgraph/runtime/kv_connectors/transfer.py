"""Moving blocks between the KV cache and a connector, at the right moments of the step loop."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.kv_connectors.connector import Connector
from stepgraph.runtime.request import Request
from stepgraph.runtime.request import Sequence as TokenSequence
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.step import Step

_MAX_STAGING_BYTES = 2**25

_Transfers = list[tuple[bytes, int]]
"""Pairs of a connector's key and a block of the KV cache."""


class KVTransfer(Feature):
    """Owns the loads and saves that the scheduler has asked for, and runs them around each step.

    It is a `KVConnectorScheduler`. It must be the last feature, so that a drafter has filled
    its layers of a block before the block is saved.
    """

    def __init__(
        self, connector: Connector, cache: KVCache, model_key: Callable[[], bytes], role: str
    ) -> None:
        self._connector = connector
        self._cache = cache
        self._model_key = model_key
        self._is_consumer = role != "kv_producer"
        self._is_producer = role != "kv_consumer"
        self._loads: _Transfers = []
        self._saves_before_step: _Transfers = []
        self._saves_after_step: _Transfers = []
        self._prefetch: tuple[Sequence[bytes], Future[Any] | None] = ((), None)
        """The hashes that `can_load` was last asked about, and their reading."""
        self._prefilling: dict[int, Request] = {}
        """By slot: the requests whose prompts may have blocks left to save."""

    def can_load(self, hashes: Sequence[bytes]) -> bool:
        if not self._is_consumer:
            return True
        if self._prefetch[0] != hashes:
            self._prefetch = hashes, self._connector.prefetch(self._keys(hashes))
        _, reading = self._prefetch
        return reading is None or reading.done()

    def schedule_loads(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> int:
        keys = self._keys(hashes) if self._is_consumer else []
        self._prefetch = (), None
        num_found = self._connector.claim(keys)
        self._loads += zip(keys[:num_found], blocks, strict=False)
        return num_found

    def schedule_saves(
        self, hashes: Sequence[bytes], blocks: Sequence[int], after_step: bool
    ) -> None:
        if self._is_producer:
            saves = self._saves_after_step if after_step else self._saves_before_step
            saves.extend(zip(self._keys(hashes), blocks, strict=False))

    def admit(self, sequence: TokenSequence) -> None:
        self._prefilling[sequence.slot] = sequence.request

    def release(self, slot: int) -> None:
        self._prefilling.pop(slot, None)

    def before_step(self, step: Step) -> None:
        # Save first: this step may reuse the blocks of finished or preempted sequences.
        self._save(self._saves_before_step)
        for keys, block_ids, staging in self._batches(self._loads):
            self._connector.load(keys, staging)
            for layer, staged in self._split_by_layer(staging):
                layer[block_ids] = staged
        self._loads.clear()
        self._connector.drop_claims()

    def after_step(self, step: Step) -> None:
        self._save(self._saves_after_step)
        if self._prefilling:
            for request in self._prefilling.values():
                request.feature_state[self] = self._connector.last_save()
            for slot in step.slots[step.is_sampling].tolist():
                self._prefilling.pop(slot, None)

    def output_waits_for(self, request: Request) -> Future[None] | None:
        """A result tells another process that it can load the prompt's blocks."""
        return request.feature_state.get(self)

    def on_idle(self) -> None:
        self._save(self._saves_before_step)
        if saved := self._connector.last_save():
            saved.result()

    def on_cache_reset(self) -> None:
        self._prefetch = (), None
        self._loads = []
        self._saves_before_step = []
        self._saves_after_step = []
        self._connector.drop_claims()

    def _keys(self, hashes: Sequence[bytes]) -> list[bytes]:
        model_key = self._model_key()
        return [hashlib.sha256(model_key + block_hash).digest() for block_hash in hashes]

    def _save(self, saves: _Transfers) -> None:
        """Save the blocks that the connector lacks, and empty `saves`."""
        if not saves:
            return
        # In reverse, so that the connector evicts a prefix's tail before its head.
        block_by_key = dict(reversed(saves))
        saves.clear()
        missing = [
            (key, block) for key, block in block_by_key.items() if not self._connector.refresh(key)
        ]
        for keys, block_ids, staging in self._batches(missing):
            for layer, staged in self._split_by_layer(staging):
                staged.copy_(layer[block_ids])
            self._connector.save(keys, staging)

    def _batches(self, transfers: _Transfers) -> Iterator[tuple[Sequence[bytes], Tensor, Tensor]]:
        """Yields keys, their block ids, and a staging buffer of [len(keys), block_bytes]."""
        block_bytes = self._cache.block_bytes
        device = self._cache.tensors[0].device
        batch_size = max(1, _MAX_STAGING_BYTES // block_bytes)
        for start in range(0, len(transfers), batch_size):
            keys, blocks = zip(*transfers[start : start + batch_size], strict=True)
            staging = torch.empty((len(keys), block_bytes), dtype=torch.uint8, device=device)
            yield keys, upload(np.array(blocks), device), staging

    def _split_by_layer(self, staging: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs each cache tensor, as [num_blocks, bytes], with its columns of `staging`."""
        layers = [tensor.flatten(1).view(torch.uint8) for tensor in self._cache.tensors]
        layer_bytes = [layer.shape[1] for layer in layers]
        return zip(layers, staging.split(layer_bytes, 1), strict=True)
