"""The engine under test, with its adapters and its source of prompts."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from stepgraph.benchmarks.floor import memory_bandwidth
from stepgraph.benchmarks.prompts import RandomPrompts
from stepgraph.config import EngineConfig
from stepgraph.llm import LLM
from stepgraph.lora.request import LoRARequest
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.executors.uniproc import UniprocExecutor
from stepgraph.runtime.planning.plan import Plan, make_plan
from stepgraph.runtime.planning.task import choose_task
from stepgraph.runtime.weights.loading import read_model_config


class UnsupportedCase(ValueError):
    """This engine cannot run the case: it is too large, or times a part that the engine lacks."""


class BenchmarkEngine:
    """A loaded `LLM`, and what timing it needs. Whoever made the `LLM` closes it."""

    def __init__(self, llm: LLM, config: EngineConfig, lora_paths: Sequence[str] = ()) -> None:
        self.llm = llm
        self.config = config
        self.plan = self.local_engine.plan if self.is_local else plan_without_loading(config)
        self.prompts = RandomPrompts.for_plan(self.plan, config.seed)
        self.loras = lora_requests(lora_paths)

    @property
    def is_local(self) -> bool:
        """Whether the whole model is in this process, so that single steps can be run."""
        return self.config.world_size == 1 and not self.config.starts_workers

    @property
    def local_engine(self) -> Engine:
        executor = self.llm.executor
        if not self.is_local or not isinstance(executor, UniprocExecutor):
            raise UnsupportedCase("a part of a step can be timed only with one rank, in-process")
        return executor.engine

    @property
    def has_floor(self) -> bool:
        """With speculation, one read of the weights may give several tokens."""
        return self.is_local and self.plan.limits.generates and not self.config.speculative_config

    def loras_in_turn(self, num_requests: int) -> list[LoRARequest | None]:
        if not self.loras:
            return [None] * num_requests
        return [self.loras[index % len(self.loras)] for index in range(num_requests)]

    def require_length(self, num_tokens: int, what: str) -> None:
        limit = self.llm.max_model_len
        if num_tokens > limit:
            raise UnsupportedCase(f"{what} take {num_tokens} tokens, and max_model_len is {limit}")

    def synchronize(self) -> None:
        """Workers need no wait: a call returns once their device has given its last token."""
        if self.plan.device.type == "cuda" and not self.config.starts_workers:
            torch.cuda.synchronize(self.plan.device)

    def seconds(self, work: Callable[[], object]) -> float:
        """From an idle device until it has finished all that `work` queued."""
        self.synchronize()
        started = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - started

    def floor_report(self, num_bytes: int, seconds: float) -> dict[str, float]:
        """For work that must read `num_bytes`, and took `seconds`."""
        floor_seconds = num_bytes / self._bandwidth
        return {
            "floor_bytes": num_bytes,
            "memory_bandwidth": self._bandwidth,
            "floor_seconds": floor_seconds,
            "floor_share": floor_seconds / seconds,
        }

    @functools.cached_property
    def _bandwidth(self) -> float:
        return memory_bandwidth(self.plan.device)


def plan_without_loading(config: EngineConfig) -> Plan:
    """What an engine in another process has chosen, or will choose."""
    checkpoint = Checkpoint(config.model, config.revision, config.hub_access)
    model_config = read_model_config(checkpoint, config)
    return make_plan(config, model_config, pooling=choose_task(checkpoint, config, model_config))


def lora_requests(lora_paths: Sequence[str]) -> list[LoRARequest]:
    return [LoRARequest(f"adapter-{n}", n, path) for n, path in enumerate(lora_paths, 1)]


def with_room_for_loras(arguments: Mapping[str, Any], lora_paths: Sequence[str]) -> dict[str, Any]:
    """Arguments of `LLM` that, unless they say otherwise, hold all these adapters at once."""
    if not lora_paths:
        return dict(arguments)
    if arguments.get("enable_lora") is False:
        raise ValueError("an adapter is given, but enable_lora is turned off")
    return {"enable_lora": True, "max_loras": len(lora_paths), **arguments}
