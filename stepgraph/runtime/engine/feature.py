"""How a feature attaches to the step loop. The engine and the runner know none by name."""

from collections.abc import Callable

from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.scheduler.scheduler import Scheduler, Step

OutputHandler = Callable[[], None]
"""Called once a step's outputs have arrived, before its tokens are recorded."""
Settle = Callable[[], Scheduler]
"""Waits for all earlier steps, and returns the scheduler, which then has all their tokens."""


class Feature:
    """Every hook is optional. They are listed in the order in which a request meets them."""

    may_need_host = False

    def warm_up(self) -> None:
        """Load whatever its hooks would otherwise compile on first use."""

    def check(self, request: Request) -> None:
        """Refuse a request with a `ValueError`, or prepare for it. Nothing has run yet."""

    def require_ready(self) -> None:
        """Raise a `RuntimeError` if no step may run now."""

    def reserve(self, sequence: Sequence, slot: int) -> bool:
        """The sequence is about to take a slot. False sets it aside, and others go first."""
        return True

    def admit(self, sequence: Sequence) -> None:
        """The sequence has taken a slot, for the first time or after a preemption."""

    def before_step(self, step: Step) -> None:
        """Nothing of the step has been queued yet."""

    def before_forward(self, step: Step, settle: Settle) -> None:
        """The step's packet has been sent. Work that is queued now runs before its forward."""

    def needs_host(self, step: Step) -> bool:
        """Whether this step's sampler must wait for `work_on_host`."""
        return False

    def work_on_host(self, step: Step, scheduler: Scheduler) -> None:
        """The forward is running, and the scheduler has all earlier tokens."""

    def after_step(self, step: Step) -> OutputHandler | None:
        """Queue more work or copies behind a step, without waiting for the device."""
        return None

    def release(self, slot: int) -> bool | None:
        """The slot's sequence has finished or was preempted. True recalls those set aside."""
        return None

    def on_idle(self, settle: Settle) -> None:
        """The last request has finished."""

    def on_cache_reset(self) -> None:
        """The KV cache has been emptied: after an interruption, for sleep, or for new weights."""
