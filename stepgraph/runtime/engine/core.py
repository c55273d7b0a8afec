"""The step loop. It keeps the device a few steps ahead of the results that the host has seen."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.kernels.step.speculation_reference import REJECTED, UNDRAFTED
from stepgraph.runtime.engine.closable_lock import ClosableLock
from stepgraph.runtime.engine.feature import Feature, OutputHandler
from stepgraph.runtime.engine.output_processor import OutputProcessor
from stepgraph.runtime.request import Request
from stepgraph.runtime.runner.runner import ModelRunner
from stepgraph.runtime.runner.transfer import DeviceEvent
from stepgraph.runtime.scheduler.scheduler import Scheduler, Step


@dataclass(frozen=True, slots=True)
class _Flight:
    step: Step
    sampled: np.ndarray
    deliveries: list[OutputHandler]
    arrival: DeviceEvent


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        progress: OutputProcessor,
        features: list[Feature],
        device: torch.device,
        depth: int,
        device_scope: Callable[[], contextlib.AbstractContextManager[None]],
        in_lockstep: bool = False,
    ) -> None:
        self.scheduler, self.runner, self.progress = scheduler, runner, progress
        self.features, self.device, self.depth = features, device, depth
        self._device_scope, self._in_lockstep = device_scope, in_lockstep
        self._flights: deque[_Flight] = deque()
        self._arrivals: deque[Request] = deque()
        self._aborts: deque[Request] = deque()
        self.lock = ClosableLock()
        self._torn = False
        """State is being changed, or was when an interrupt came: even a recovery can be cut off."""
        self.phase: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        """Names a stretch of the host's work. A profiler puts its own marker here."""

    def submit(self, requests: Iterable[Request]) -> None:
        """Queue requests that `InputProcessor` has checked. Safe from any thread."""
        self._arrivals.extend(requests)

    def abort(self, requests: Iterable[Request]) -> None:
        """Safe from any thread, and from a finalizer that interrupts a step."""
        self._aborts.extend(request for request in requests if not request.finished)
        if self._aborts and self.lock.mutex.acquire(blocking=False):
            try:
                if not self._torn:  # or the aborts wait for the recovery
                    self._torn = True
                    self._take_mail()
                    self._torn = False
            finally:
                self.lock.mutex.release()

    def run_until(self, done: Callable[[], object]) -> None:
        with self.exclusive():
            self.require_ready()
            while not done():
                self.lock.require_open()
                self._step()
            self._rest()

    def run_steps(self, most: int, done: Callable[[], object]) -> None:
        """For a caller that must not wait long. Ranks in lockstep cannot stop when one is done."""
        with self.exclusive():
            self.require_ready()
            for _ in range(most):
                if not self._try_step() or (done() and not self._in_lockstep):
                    break
            self._rest()

    def keep_company(self) -> None:
        """Serve the other ranks' steps until they too have come here."""
        with self.exclusive():
            while self.runner.stand_by(False):
                pass

    def require_ready(self) -> None:
        for feature in self.features:
            feature.require_ready()

    def empty_cache(self) -> None:
        """Within `exclusive`. Requests that are running will compute their tokens again."""
        self.drain()
        if self.scheduler.running:
            self.progress.restart()
        self.scheduler.pool.reset_prefix_cache()
        for feature in self.features:
            feature.on_cache_reset()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Drive the device. If anything interrupts, the engine is left ready to go on."""
        with self.lock.held(), self._device_scope():
            if self._torn:
                self._recover()
            self._torn = True
            try:
                yield
            except BaseException:
                if not self.lock.closed:
                    self._recover()
                raise
            self._torn = False

    def warm_up(self) -> None:
        # So many new objects would set off collections of the whole heap, at 0.2 s each.
        with self.exclusive(), gc_disabled():
            self.require_ready()
            self.runner.warm_up(any(feature.may_need_host for feature in self.features))
            for feature in self.features:
                feature.warm_up()

    def drain(self) -> None:
        while self._flights:
            self._land()

    def _rest(self) -> None:
        self._take_mail()
        for feature in () if self.progress.unfinished else self.features:
            feature.on_idle(self._settle)

    def _step(self) -> None:
        if not self._try_step():
            raise RuntimeError("the engine was asked to wait, but has nothing to run")

    def _try_step(self) -> bool:
        with self.phase("stepgraph: schedule"):
            self._take_mail()
            step = self.scheduler.schedule()
        if step:
            with self.phase("stepgraph: launch"):
                self._launch(step)
        elif not self.runner.stand_by(bool(self._flights)):
            return False
        if self._flights and (not step or len(self._flights) >= self.depth):
            self._land()
        return True

    def _take_mail(self) -> None:
        while self._arrivals:
            self.progress.begin(self._arrivals[0])
            self._arrivals.popleft()
        while self._aborts:
            for sequence in self._aborts[0].sequences:
                self.progress.finish(sequence, "abort")
            self._aborts.popleft()

    def _launch(self, step: Step) -> None:
        for admission in step.admitted:
            self.progress.admit(admission)
            for feature in self.features:
                feature.admit(admission.sequence)
        for feature in self.features:
            feature.before_step(step)
        waiting = [feature for feature in self.features if feature.needs_host(step)]
        if waiting and self.scheduler.limits.stages > 1:
            self.drain()  # the last stage cannot land a step while it waits for this one's stream
        host_work = partial(self._work_on_host, step, waiting) if waiting else None
        sampled = self.runner.launch(step, partial(self._before_forward, step), host_work)
        deliveries = [found for feature in self.features if (found := feature.after_step(step))]
        self._flights.append(_Flight(step, sampled, deliveries, DeviceEvent(self.device)))

    def _before_forward(self, step: Step) -> None:
        for feature in self.features:
            feature.before_forward(step, self._settle)

    def _work_on_host(self, step: Step, features: list[Feature]) -> None:
        scheduler = self._settle()
        for feature in features:
            with self.phase(f"stepgraph: {type(feature).__name__}"):
                feature.work_on_host(step, scheduler)

    def _settle(self) -> Scheduler:
        self.drain()
        return self.scheduler

    def _land(self) -> None:
        flight = self._flights.popleft()
        with self.phase("stepgraph: wait for outputs"):
            flight.arrival.wait()
        with self.phase("stepgraph: record tokens"):
            step = flight.step
            if self.scheduler.draft_policy:
                places = flight.sampled.reshape(-1, step.decode_query_len)
                drafted = (places > UNDRAFTED).sum(1) - 1
                self.scheduler.land(step, (places > REJECTED).sum(1), drafted)
            for deliver in flight.deliveries:
                deliver()
            for place in range(
                step.decode_query_len
            ):  # in turn, since any token may end its sequence
                tokens = flight.sampled[place :: step.decode_query_len]
                drew = step.is_sampling if step.decode_query_len == 1 else tokens > REJECTED
                rows = drew & self.scheduler.still_running(step)
                self.progress.advance(step.slots[rows], tokens[rows])

    def _recover(self) -> None:
        """Ctrl-C can land between any two lines, so start again from the tokens that are known."""
        self._flights.clear()
        self.runner.abandon_step()
        self.progress.restart()
        self.empty_cache()
        self._torn = False
