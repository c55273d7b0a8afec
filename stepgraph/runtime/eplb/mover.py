"""Moving layers to their new placements: at once, or in the background while steps go on."""

import concurrent.futures
import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from stepgraph.runtime.distributed.topology import Group
from stepgraph.runtime.eplb.layers import BalancedLayer
from stepgraph.runtime.eplb.policy import place_experts
from stepgraph.runtime.eplb.transfer import FetchedExperts, Link, fetch_experts, plan_moves


class StagedLayer(NamedTuple):
    """A layer whose new experts have arrived, and are not in their slots yet."""

    layer: BalancedLayer
    placement: np.ndarray
    fetched: FetchedExperts
    num_moves: int  # on all ranks


def stage_layer(layer: BalancedLayer, load: np.ndarray, link: Link) -> StagedLayer:
    """Place its experts for `load`, and fetch this rank's new ones. Nothing changes yet."""
    placement = place_experts(load, layer.placement)
    moves = plan_moves(layer.placement, placement)
    return StagedLayer(layer, placement, fetch_experts(moves, layer.tensors(), link), len(moves))


class BackgroundMover:
    """Owns the thread that stages one layer at a time, and the layers that wait for it."""

    def __init__(self, device: torch.device, commit: Callable[[StagedLayer], None]) -> None:
        self._commit = commit
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "stepgraph eplb")
        self._waiting: deque[tuple[BalancedLayer, np.ndarray]] = deque()
        self._staging: concurrent.futures.Future[StagedLayer] | None = None  # the first that waits
        self._is_stale = False

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def add(self, layers: Iterable[tuple[BalancedLayer, np.ndarray]]) -> None:
        """Each comes with its load."""
        self._waiting += layers

    def advance(self, group: Group, link: Link) -> None:
        """Commit the layer that all ranks have staged, and start the next. Call it between steps.

        The ranks' threads end at different times, so they agree on the step in an all-reduce.
        """
        if self._staging:
            is_done = self._staging.done()
            if is_done:
                self._staging.result()  # raises what the thread raised
            is_running, is_stale = group.all_reduce_max([not is_done, self._is_stale])
            if is_running:
                return
            if not is_stale:
                self._commit(self._staging.result())
                self._waiting.popleft()
            self._staging = None
        if self._waiting:
            self._start(*self._waiting[0], link)

    def release_weights(self) -> None:
        """Wait until the thread reads no weights. They may change next, so the layer starts over.

        One rank may call it without the others.
        """
        if self._staging:
            concurrent.futures.wait([self._staging])
            if self._staging.exception() is None:
                self._staging.result().fetched.clear()
            self._is_stale = True

    def cancel(self) -> None:
        """Leave the layers that wait where they are. All ranks call it between the same steps."""
        self.release_weights()
        self._staging = None
        self._waiting.clear()

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown()

    def _start(self, layer: BalancedLayer, load: np.ndarray, link: Link) -> None:
        stream = self._stream
        if stream:  # the last commit may still read memory that the thread will now reuse
            stream.wait_stream(torch.cuda.current_stream(stream.device))

        def stage() -> StagedLayer:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                staged = stage_layer(layer, load, link)
            if stream:
                stream.synchronize()
            return staged

        self._is_stale = False
        self._staging = self._thread.submit(stage)
