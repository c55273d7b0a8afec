"""The methods of `AsyncLLM` that run no request."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from stepgraph.config import checks
from stepgraph.lora.request import LoRARequest
from stepgraph.metrics import Gauge, Metric, merge_reports
from stepgraph.runtime.async_engine.client import AsyncEngineClient
from stepgraph.runtime.executors.executor import Method
from stepgraph.runtime.weights.updates import copied_to_host

_PAUSE_MODES = ("abort", "wait", "keep")
_DRAIN_POLL_SECONDS = 0.01


class AsyncEngineControls:
    """A base class. Each call takes effect between two steps."""

    def __init__(self, client: AsyncEngineClient) -> None:
        self.client = client
        """For the project's own front ends: it may change."""
        self._is_paused = False
        self._num_pending_sleeps = 0
        self._lora_ids: set[int] = set()

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool | None = None,
        clear_cache: bool = True,
    ) -> None:
        """Stop taking steps. New requests wait for `resume_generation`.

        Args:
            mode: What becomes of unfinished requests: "abort" ends them, "wait" runs them to their
                end first, and "keep" has them go on afterwards.
            wait_for_inflight_requests: True is the same as `mode="wait"`.
            clear_cache: Forget cached prefixes, and have kept requests compute theirs again.
        """
        checks.choice("mode", mode, _PAUSE_MODES)
        checks.flag("clear_cache", clear_cache)
        self._is_paused = True
        await self._pause("wait" if wait_for_inflight_requests else mode)
        if clear_cache:
            await self.reset_prefix_cache(reset_running_requests=True)

    async def resume_generation(self) -> None:
        self._is_paused = False
        await self._resume_unless_held()

    async def is_paused(self) -> bool:
        return self._is_paused

    async def wait_for_requests_to_drain(self, drain_timeout: float = 300) -> None:
        """Wait until no request is unfinished, or raise a `TimeoutError` after so many seconds."""
        async with asyncio.timeout(checks.number("drain_timeout", drain_timeout, 0)):
            while self.client.streams:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Give the device's memory back. New requests wait for `wake_up`.

        Args:
            level: 1 keeps the weights on the host, and 2 drops them.
            mode: As for `pause_generation`.
        """
        # A refusal must come before anything is aborted.
        checks.integer("level", level, 1, 2)
        checks.choice("mode", mode, _PAUSE_MODES)
        if not self.client.config.enable_sleep_mode:
            raise ValueError("sleep and wake_up need enable_sleep_mode=True")
        self._num_pending_sleeps += 1
        try:
            await self._pause(mode)
            await self.client.call("sleep", level)
        finally:
            self._num_pending_sleeps -= 1
            await self._resume_unless_held()

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory that `tags` names: "weights", "kv_cache", or by default both."""
        await self.client.call("wake_up", tags)

    async def is_sleeping(self) -> bool:
        return (await self.client.call("is_sleeping"))[0]

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """As `LLM.reset_prefix_cache`."""
        await self.client.call("reset_prefix_cache", reset_running_requests, reset_connector)
        return True

    async def reset_encoder_cache(self) -> None:
        """Forget what was computed from images and audio, and so the whole KV cache too."""
        if self.client.info.modality:
            await self.reset_prefix_cache(reset_running_requests=True)

    reset_mm_cache = reset_encoder_cache

    async def load_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
    ) -> None:
        """As `LLM.load_weights`. The tensors are copied through host memory."""
        await self.client.call("load_weights", copied_to_host(weights))

    async def reload_weights(self, path: str | os.PathLike[str] | None = None) -> None:
        """As `LLM.reload_weights`."""
        await self.client.call("reload_weights", path)

    async def collective_rpc(
        self,
        method: Method,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """As `LLM.collective_rpc`. The function, its arguments and its results are pickled."""
        if not (isinstance(method, str) or callable(method)):
            checks.refuse("method", "a name or a function", method)
        arguments = checks.listed("args", args)
        keywords = checks.mapping("kwargs", kwargs or {})
        if timeout is not None:
            checks.number("timeout", timeout, 0, 1e9, above=True)
        if method == "load_weights":
            arguments = [copied_to_host(*arguments, **keywords)]
            keywords = {}
        async with asyncio.timeout(timeout):
            return await self.client.call(method, *arguments, **keywords)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter while steps go on. Its requests get these weights until its removal."""
        if not isinstance(lora_request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", lora_request)
        await self.client.call_beside_steps("add_lora", lora_request)
        self._lora_ids.add(lora_request.lora_int_id)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Its running requests finish, and its memory is then reused."""
        if lora_id not in self._lora_ids:
            return False
        self._lora_ids.remove(lora_id)
        await self.client.call_beside_steps("remove_lora", lora_id)
        return True

    async def list_loras(self) -> set[int]:
        """The ids that `add_lora` has added."""
        return set(self._lora_ids)

    async def scale_elastic_ep(
        self, new_data_parallel_size: int, drain_timeout: float = 300
    ) -> None:
        """As `LLM.scale_elastic_ep`. The change goes on if the caller is cancelled."""
        await self.client.scale(new_data_parallel_size, drain_timeout)

    async def get_metrics(self) -> list[Metric]:
        """As `LLM.get_metrics`."""
        reports = await self.client.call("metrics")
        metrics = merge_reports(reports, self.client.config.ranks_per_replica)
        num_held = sum(stream.num_held_sequences for stream in list(self.client.streams.values()))
        for index, metric in enumerate(metrics):
            if isinstance(metric, Gauge) and metric.name.endswith(":num_requests_waiting"):
                metrics[index] = replace(metric, value=metric.value + num_held)
        return metrics

    async def _resume_unless_held(self) -> None:
        if not (self._is_paused or self._num_pending_sleeps):
            await self.client.resume()

    async def _pause(self, mode: str) -> None:
        earlier = dict(self.client.streams)
        await self.client.pause(drains=mode == "wait")
        if mode == "abort":  # only now, so that they keep the tokens of the steps in flight
            streams = self.client.streams
            self.client.abort(x for x, stream in earlier.items() if streams.get(x) is stream)
