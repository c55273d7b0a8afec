"""What a training loop does to an engine between rollouts: sleep, waking, and new weights."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from stepgraph import checks
from stepgraph.assembly.live_weights import LiveWeights
from stepgraph.runtime.engine import Engine
from stepgraph.runtime.sleep import TAGS, WEIGHTS, Sleeper

_CALLABLE = ("load_weights", "reload_weights", "update_config", "sleep", "wake_up")


class Controls:
    """Each checks first, so that a refusal costs running requests and cached prefixes nothing."""

    def __init__(self, engine: Engine, weights: LiveWeights, sleeper: Sleeper | None) -> None:
        self._engine, self._weights, self._sleeper = engine, weights, sleeper

    @property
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
        writes = self._weights.plan_push(weights)
        with self._changing_weights():
            self._weights.write(writes)

    def reload_weights(self, weights_path: Any = None) -> None:
        self._require_awake()
        writes, source = self._weights.plan_reload(weights_path)
        with self._changing_weights():
            self._weights.write(writes, source)

    def update_config(self, overrides: Mapping[str, Any]) -> None:
        self._weights.update_source(overrides)

    def call(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        function = getattr(self, checks.choice("method", method, _CALLABLE))
        return function(*checks.listed("args", args), **checks.mapping("kwargs", kwargs))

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

    def _require_sleeper(self) -> Sleeper:
        if self._sleeper is None:
            raise ValueError("sleep and wake_up need LLM(enable_sleep_mode=True)")
        return self._sleeper
