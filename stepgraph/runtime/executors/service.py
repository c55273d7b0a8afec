"""The commands that a worker carries out. All ranks of a replica get the same, in one order."""

import datetime
import random
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stepgraph.config import EngineConfig
from stepgraph.kernels.platforms import Platform, register_platform
from stepgraph.models.registry import register_model
from stepgraph.outputs import RequestOutput
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.executors.executor import Facts
from stepgraph.runtime.executors.uniproc import UniprocExecutor
from stepgraph.runtime.request import Request

_STEPS_A_TURN = 16
"""Then the worker looks for commands. Ranks must stop at the same step, so it is no time span."""


@dataclass(frozen=True)
class Start:
    config: EngineConfig
    rank: int
    device: int | None
    rendezvous: str
    """A file, so that nothing has to listen for the ranks to meet."""
    models: dict[str, Any]
    platforms: dict[str, Platform]


@dataclass(frozen=True)
class News:
    outputs: dict[int, RequestOutput]
    texts: dict[int, str]


class Service:
    _local: UniprocExecutor

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._keys: dict[Request, int] = {}
        self._streamed: dict[int, int] = {}
        """How much of each one's text has been reported."""
        self._finished: deque[Request] = deque()

    def start(self, start: Start) -> Facts:
        config = start.config
        for architecture, model_class in start.models.items():
            register_model(architecture, model_class)
        for name, platform in start.platforms.items():
            register_platform(name, platform)
        if start.device is not None:
            torch.cuda.set_device(start.device)
        dist.init_process_group(
            "gloo", store=dist.FileStore(start.rendezvous, config.world_size), rank=start.rank,
            world_size=config.world_size,
            timeout=datetime.timedelta(seconds=2 * config.distributed_timeout_seconds),
        )  # fmt: skip
        ranks = config.tensor_parallel_size * config.pipeline_parallel_size
        for seed in (random.seed, np.random.seed, torch.manual_seed):  # for the user's own code
            seed((config.seed + start.rank // ranks) % 2**32)
        self._local = UniprocExecutor(config)
        self._reports = start.rank % ranks == ranks - 1  # in the last stage
        return self._local.facts

    def prepare(self, jobs: dict[int, RawRequest], streamed: bool) -> None:
        requests = self._local.prepare(list(jobs.values()), streamed)
        self._requests.update(zip(jobs, requests, strict=True))
        self._keys.update(zip(requests, jobs, strict=True))

    def run(self, submitted: list[int], aborted: list[int], steps: bool) -> News:
        engine = self._local.parts.engine
        self._local.submit([self._requests[key] for key in submitted], self._finished)
        self._streamed |= {
            key: 0 for key in submitted if self._requests[key].sequences[0].is_streamed
        }
        engine.abort([self._forget(key) for key in aborted if key in self._requests])
        if steps:
            engine.run_steps(_STEPS_A_TURN, lambda: self._finished or self._streamed)
        news = News({}, {})
        for key, start in self._streamed.items():
            if text := self._requests[key].sequences[0].text:
                news.texts[key] = text.text[start : text.settled_length()]
                self._streamed[key] += len(news.texts[key])
        while self._finished:
            if (known := self._keys.get(self._finished.popleft())) is not None:
                request = self._forget(known)
                if self._reports:
                    news.outputs[known] = self._local.output_of(request)
        return news

    def call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self._local.call(method, *arguments, **keywords)[0]

    def _forget(self, key: int) -> Request:
        self._streamed.pop(key, None)
        del self._keys[self._requests[key]]
        return self._requests.pop(key)
