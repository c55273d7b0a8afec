"""All that can be done to an engine between its requests."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from stepgraph.config import checks
from stepgraph.metrics import Metric
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.engine.core import EngineCore
from stepgraph.runtime.weights.sleep import TAGS, WEIGHTS, SleepMode
from stepgraph.runtime.weights.updates import WeightUpdater


class Controls:
    """Each checks first, so that a refusal costs running requests and cached prefixes nothing."""

    def __init__(
        self,
        engine: EngineCore,
        weights: WeightUpdater,
        sleeper: SleepMode | None,
        topology: Topology,
    ) -> None:
        self._engine, self._weights, self._sleeper = engine, weights, sleeper
        self._topology = topology
        self._profiler: torch.profiler.profile | None = None

    def metrics(self) -> list[Metric]:
        return self._engine.progress.metrics()

    def warm_up(self) -> None:
        self._engine.warm_up()

    def reset_prefix_cache(self) -> None:
        with self._engine.exclusive():
            self._engine.scheduler.pool.reset_prefix_cache()

    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile(acc_events=True)
        self._profiler.start()
        self._engine.phase = torch.profiler.record_function

    def end_profile(self, path: str) -> None:
        """Only the first rank writes its trace."""
        profiler, self._profiler, topology = self._profiler, None, self._topology
        self._engine.phase = contextlib.nullcontext
        if profiler:
            profiler.stop()
            if not (topology.replica or (topology.model and topology.model.index)):
                profiler.export_chrome_trace(path)

    def is_sleeping(self) -> bool:
        return bool(self._sleeper and self._sleeper.asleep)

    def sleep(self, level: int = 1) -> None:
        sleeper = self._require_sleeper()
        checks.integer("level", level, 1, 2)
        with self._engine.exclusive():
            self._engine.empty_cache()
            self._weights.before_sleep(level)
            sleeper.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        sleeper, tags = (
            self._require_sleeper(),
            TAGS if tags is None else checks.listed("tags", tags),
        )
        for tag in tags:
            checks.choice("a tag", tag, TAGS)
        with self._engine.exclusive():
            sleeper.wake_up(tags)

    def load_weights(self, weights: Any) -> None:
        self._require_awake()
        with self._topology.refusing_together():
            writes = self._weights.plan_push(weights)
        with self._changing_weights():
            self._weights.write(writes)

    def reload_weights(self, weights_path: Any = None) -> None:
        self._require_awake()
        with self._topology.refusing_together():
            writes, source = self._weights.plan_reload(weights_path)
        with self._changing_weights():
            self._weights.write(writes, source)

    def update_config(self, overrides: Mapping[str, Any]) -> None:
        self._weights.update_source(overrides)

    @contextlib.contextmanager
    def _changing_weights(self) -> Iterator[None]:
        """The caller may fill its tensors, and then reuse them, on any stream."""
        device = self._engine.device
        with self._engine.exclusive():
            self._require_awake()  # another thread may have come between
            self._engine.empty_cache()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            yield
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def _require_awake(self) -> None:
        if self._sleeper:
            self._sleeper.require_awake([WEIGHTS])

    def _require_sleeper(self) -> SleepMode:
        if self._sleeper is None:
            raise ValueError("sleep and wake_up need LLM(enable_sleep_mode=True)")
        return self._sleeper
