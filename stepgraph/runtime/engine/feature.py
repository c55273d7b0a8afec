"""How a feature attaches to the step loop. The engine core and the runner know none by name."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from stepgraph.metrics import Metric
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step


class EngineNotReadyError(RuntimeError):
    """No step may run until the caller wakes the engine or gives it weights. Nothing is lost."""


@dataclass(slots=True)
class StepOutput:
    """What a step produced, on the host. Output handlers may add to it."""

    tokens: np.ndarray  # [rows, decode_query_len]
    finished: list[tuple[Sequence, str]]  # those that end without a token, and their finish reason


OutputHandler = Callable[[StepOutput], None]
"""Called once a step's copies have reached the host, before its tokens are recorded."""


class Feature:
    """Optional hooks, in the order in which a request meets them.

    `EngineCore._launch` shows where the hooks of a step run. A hook may read the scheduler, but it
    never waits for a step, or schedules or finishes a sequence: it asks through its return value.
    """

    # Called by the input processor.

    def check(self, request: Request) -> None:
        """Refuse a request with a `ValueError`, or prepare for it. Nothing has run yet."""

    # Called by the scheduler.

    def reserve(self, sequence: Sequence, slot: int) -> bool:
        """The sequence is about to take a slot. With False it waits, and others go first."""
        return True

    def release(self, slot: int) -> bool | None:
        """The slot's sequence has finished or was preempted.

        Return True if a sequence that `reserve` turned away may fit now.
        """
        return None

    # Called by the core, for each step.

    def admit(self, sequence: Sequence) -> None:
        """The sequence has taken a slot, for the first time or after a preemption."""

    def before_step(self, step: Step) -> None:
        """Nothing of the step has been queued yet."""

    def needs_all_hidden_states(self, step: Step) -> bool:
        """For a step with prefill: whether `after_step` reads more than each row's last token."""
        return False

    def needs_tokens_before_forward(self, step: Step) -> bool:
        """Whether `before_forward` must see all earlier steps' tokens. The device then idles."""
        return False

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        """The step's packet has been sent. Work that is queued now runs before its forward."""

    may_need_host = False
    """Whether `needs_host` is ever true, so that warm-up captures the graphs for it."""

    def needs_host(self, step: Step) -> bool:
        """Whether this step's sampler must wait for `work_on_host`."""
        return False

    def work_on_host(self, step: Step, scheduler: Scheduler) -> None:
        """The forward is running, and the scheduler has all earlier steps' tokens."""

    def after_step(self, step: Step) -> OutputHandler | None:
        """Queue more work or copies behind the step, without waiting for the device."""
        return None

    # Called by the executor, in the caller's thread.

    def output_waits_for(self, request: Request) -> Future[None] | None:
        """Work that must end before a finished request with `feature_state` gives its output."""
        return None

    def metrics(self) -> list[Metric]:
        """Its own, for `get_metrics`."""
        return []

    # Called by the core, between steps.

    def require_ready(self) -> None:
        """Raise an `EngineNotReadyError` if no step may run now."""

    def warm_up(self) -> None:
        """Load whatever the other hooks would compile on first use."""

    def on_idle(self) -> None:
        """The last request has finished."""

    def on_cache_reset(self) -> None:
        """The KV cache has been emptied: after an exception, for sleep, or for new weights."""
