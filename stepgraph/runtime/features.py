"""How a feature attaches to the step loop. The engine and the runner know none by name."""

from collections.abc import Callable

import numpy as np

from stepgraph.runtime.requests import Request, Sequence
from stepgraph.runtime.scheduler import Step

Delivery = Callable[[], None]
"""Called once a step's outputs have arrived, before its tokens are recorded."""


class Feature:
    """Every hook is optional. They are listed in the order in which a request meets them."""

    may_need_host = False

    def warm_up(self) -> None:
        """Load whatever `after_step` would otherwise compile on first use."""

    def check(self, request: Request) -> None:
        """Refuse a request with a `ValueError`, or prepare for it. Nothing has run yet."""

    def admit(self, sequence: Sequence) -> None:
        """The sequence has taken a slot, for the first time or after a preemption."""

    def needs_host(self, step: Step) -> bool:
        """Whether this step's sampler must wait for `work_on_host`."""
        return False

    def work_on_host(self, step: Step, live: np.ndarray, history: np.ndarray) -> None:
        """The forward is running, and `history` has all earlier tokens. `live` rows still run."""

    def after_step(self, step: Step) -> Delivery | None:
        """Queue more work or copies behind a step, without waiting for the device."""
        return None

    def release(self, slot: int) -> None:
        """The slot's sequence has finished or was preempted."""
