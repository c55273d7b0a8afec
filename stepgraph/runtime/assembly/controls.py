"""All that can be done to an engine besides running requests."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from stepgraph.config import checks
from stepgraph.lora.request import LoRARequest
from stepgraph.metrics import Metric
from stepgraph.models.loading.progress import status_line
from stepgraph.runtime.distributed.topology import Group, Topology, raise_on_all
from stepgraph.runtime.engine.driver import Driver
from stepgraph.runtime.lora.slots import LoRAManager
from stepgraph.runtime.weights.sleep import TAGS, WEIGHTS, SleepMode
from stepgraph.runtime.weights.updates import WeightUpdater


class Controls:
    """Methods that `Executor.collective_rpc` calls on every rank.

    Each checks its arguments first, so that a refusal costs running requests and the prefix cache
    nothing.
    """

    def __init__(
        self,
        driver: Driver,
        weights: WeightUpdater,
        sleep_mode: SleepMode | None,
        topology: Topology,
        has_connector: bool,
    ) -> None:
        self._driver = driver
        self._core = driver.core
        self._weights = weights
        self._sleep_mode = sleep_mode
        self._topology = topology
        self._has_connector = has_connector
        self._profiler: torch.profiler.profile | None = None

    def metrics(self) -> list[Metric]:
        of_features = [metric for feature in self._core.features for metric in feature.metrics()]
        return self._core.output_processor.metrics() + of_features

    def warm_up(self) -> None:
        with self._driver.exclusive(), status_line("Compiling kernels and capturing CUDA graphs"):
            self._core.warm_up()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> None:
        checks.flag("reset_running_requests", reset_running_requests)
        if checks.flag("reset_connector", reset_connector) and self._has_connector:
            raise ValueError(
                "reset_connector is not supported: a KV connector's keys cover the weights, so "
                "its entries are never stale"
            )
        with self._driver.exclusive():
            if reset_running_requests:
                self._core.reset_kv_cache()
            else:
                self._core.scheduler.reset_prefix_cache()

    def drain(self) -> None:
        """Record the tokens of the steps in flight."""
        with self._driver.exclusive():
            self._core.drain()

    def add_lora(self, lora: LoRARequest, *, on_all_replicas: bool = False) -> None:
        """Check an adapter and keep it in host memory. Steps may run meanwhile.

        Each rank checks only its own shard, so they take it or refuse it together.
        """
        manager = self._lora_manager()
        topology = self._topology
        with raise_on_all(topology.world_group if on_all_replicas else topology.replica_group):
            self._require_awake()
            adapter = manager.read(lora)
        manager.add(lora, adapter)

    def remove_lora(self, lora_id: int) -> None:
        self._lora_manager().remove(lora_id)

    def start_profile(self, record_shapes: bool = False) -> None:
        self._profiler = torch.profiler.profile(acc_events=True, record_shapes=record_shapes)
        self._profiler.start()
        self._core.profiler_range = torch.profiler.record_function

    def end_profile(self, path: str) -> None:
        """Only the first rank writes its trace."""
        self._core.profiler_range = contextlib.nullcontext
        profiler = self._profiler
        self._profiler = None
        if profiler:
            profiler.stop()
            if self._topology.is_first_rank:
                profiler.export_chrome_trace(path)

    def is_sleeping(self) -> bool:
        return bool(self._sleep_mode and self._sleep_mode.asleep)

    def sleep(self, level: int = 1) -> None:
        sleep_mode = self._require_sleep_mode()
        checks.integer("level", level, 1, 2)
        with self._driver.exclusive():
            self._core.reset_kv_cache()
            self._weights.before_sleep(level)
            sleep_mode.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        sleep_mode = self._require_sleep_mode()
        tags = TAGS if tags is None else checks.listed("tags", tags)
        for tag in tags:
            checks.choice("a tag", tag, TAGS)
        with self._driver.exclusive():
            sleep_mode.wake_up(tags)

    def load_weights(self, weights: Any, *, on_all_replicas: bool = False) -> None:
        """The ranks of one model take it or refuse it together; `on_all_replicas`, all ranks do."""
        with raise_on_all(self._update_group(on_all_replicas)):
            self._require_awake()
            writes = self._weights.plan_load(weights)
        with self._changing_weights():
            self._weights.write(writes)

    def reload_weights(self, weights_path: Any = None, *, on_all_replicas: bool = False) -> None:
        group = self._update_group(on_all_replicas)
        self._weights.agree_on_pushed(group)
        with raise_on_all(group):
            self._require_awake()
            writes, source = self._weights.plan_reload(weights_path)
        with self._changing_weights():
            self._weights.write(writes, source)

    def update_config(self, overrides: Mapping[str, Any]) -> None:
        self._weights.update_source(overrides)

    def apply_model(self, function: Callable[[torch.nn.Module], Any]) -> Any:
        """It may write to the weights, so whatever was computed from them is dropped."""
        self._require_awake()
        with self._changing_weights():
            self._weights.forget_digest()
            return function(self._weights.model)

    @contextlib.contextmanager
    def _changing_weights(self) -> Iterator[None]:
        """It synchronizes, because the caller may fill and reuse its tensors on any stream."""
        device = self._core.runner.device
        with self._driver.exclusive():
            self._require_awake()  # another thread may have come between
            self._core.reset_kv_cache()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            yield
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def _update_group(self, on_all_replicas: bool) -> Group | None:
        return self._topology.world_group if on_all_replicas else self._topology.model_group

    def _lora_manager(self) -> LoRAManager:
        for feature in self._core.features:
            if isinstance(feature, LoRAManager):
                return feature
        raise ValueError("an adapter needs enable_lora=True")

    def _require_awake(self) -> None:
        if self._sleep_mode:
            self._sleep_mode.require_awake([WEIGHTS])

    def _require_sleep_mode(self) -> SleepMode:
        if self._sleep_mode is None:
            raise ValueError("sleep and wake_up need LLM(enable_sleep_mode=True)")
        return self._sleep_mode
