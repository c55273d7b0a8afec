"""Driving an engine core from the threads that call `LLM`, or from a worker's command loop."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from stepgraph.runtime.engine.closable_lock import ClosableLock
from stepgraph.runtime.engine.core import EngineCore
from stepgraph.runtime.engine.input_queue import InputQueue
from stepgraph.runtime.engine.leader import LeaderElection
from stepgraph.runtime.request import Request

ContextFactory = Callable[[], contextlib.AbstractContextManager[None]]


class Driver:
    """Owns access to a core: its lock, its input queue, and its recovery after an exception.

    There is no engine thread. Steps run in a thread that waits for an output.
    """

    def __init__(self, core: EngineCore, inputs: InputQueue, device_scope: ContextFactory) -> None:
        """`device_scope` selects the engine's device, stream and grad mode."""
        self.core = core
        self.lock = ClosableLock()
        self._inputs = inputs
        self._device_scope = device_scope
        self._election = LeaderElection()
        # Set while the core is being changed. It stays set if even the recovery is interrupted.
        self._needs_recovery = False

    def submit(self, requests: Iterable[Request]) -> None:
        """Safe from any thread. The requests join the batch at the next step."""
        self._inputs.add(requests)

    def abort(self, requests: Iterable[Request]) -> None:
        """Safe from any thread, and from a finalizer that interrupts a step."""
        self._inputs.abort(requests)
        if not self._inputs.has_aborts() or not self.lock.mutex.acquire(blocking=False):
            return  # whoever holds the lock applies them
        try:
            if not self._needs_recovery:
                self._needs_recovery = True
                self._inputs.apply_now(self.core)
                self._needs_recovery = False
        finally:
            self.lock.mutex.release()

    def run_until(self, done: Callable[[], object]) -> None:
        """Run steps until `done()`, or wait while another thread runs them."""
        self._election.lead_or_follow(done, partial(self._lead_until, done))

    def run_steps(self, max_steps: int, done: Callable[[], object]) -> None:
        """For a worker, which must look for commands now and then. It stops early if idle."""
        with self.exclusive():
            self.core.require_ready()
            for _ in range(max_steps):
                if not self._step() or done():
                    break
            self._pause()

    def flush(self) -> None:
        """Apply the input queue without a step. All ranks of the replica must call it."""
        with self.exclusive():
            self._inputs.apply_before_step(self.core)
            self.core.notify_if_idle()

    def serve_other_replicas(self) -> None:
        """Run padding for the replicas that share our experts, until all of them call this."""
        with self.exclusive():
            while self.core.runner.run_dummy_batch_for_peers(is_busy=False):
                pass

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Sole use of the core and the device. After an exception, the core is ready to go on."""
        with self.lock.held(), self._device_scope():
            if self._needs_recovery:
                self.core.recover()
            self._needs_recovery = True
            try:
                yield
            except BaseException:
                if not self.lock.closed:
                    self.core.recover()
                    self._needs_recovery = False
                raise
            self._needs_recovery = False

    def _lead_until(self, done: Callable[[], object]) -> None:
        with self.exclusive():
            self.core.require_ready()
            while not done():
                self.lock.require_open()
                if not self._step() and not done():
                    raise RuntimeError("the engine was asked to wait, but has nothing to run")
                self._election.wake_finished()
            self._pause()

    def _step(self) -> bool:
        self._inputs.apply_before_step(self.core)
        return self.core.step()

    def _pause(self) -> None:
        self._inputs.apply_now(self.core)
        self.core.notify_if_idle()
