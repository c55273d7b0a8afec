"""The engine core: schedule a step, launch it, and process the outputs of an earlier one."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.kernels.step.speculation_reference import REJECTED, UNDRAFTED
from stepgraph.runtime.engine.failures import RequestFailures
from stepgraph.runtime.engine.feature import Feature, OutputHandler, StepOutput
from stepgraph.runtime.engine.output_processor import OutputProcessor
from stepgraph.runtime.request import Request
from stepgraph.runtime.runner.runner import ModelRunner
from stepgraph.runtime.runner.transfer import DeviceEvent
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step


@dataclass(frozen=True, slots=True)
class _StepInFlight:
    """A step that has been queued on the device, and whose outputs the host has not read."""

    step: Step
    sampled: np.ndarray  # filled once `done` has passed
    handlers: list[OutputHandler]
    failed: dict[str, str]  # the cause, by request id
    done: DeviceEvent


class EngineCore:
    """Owns the step loop and the steps in flight. It is not thread-safe: a `Driver` calls it.

    The host launches up to `max_steps_in_flight` steps before it reads the first one's tokens, so
    the device does not wait for it (async scheduling).
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        output_processor: OutputProcessor,
        features: list[Feature],
        failures: RequestFailures,
        max_steps_in_flight: int,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.output_processor = output_processor
        self.features = features
        self.max_steps_in_flight = max_steps_in_flight
        self.profiler_range: Callable[[str], contextlib.AbstractContextManager[Any]]
        self.profiler_range = contextlib.nullcontext  # `record_function` while profiling
        self._failures = failures
        self._is_pipeline = scheduler.limits.num_pipeline_stages > 1
        self._in_flight: deque[_StepInFlight] = deque()

    def add_request(self, request: Request) -> None:
        """Queue a request that the `InputProcessor` has checked."""
        self.output_processor.add_request(request)

    def abort(self, request: Request) -> None:
        for sequence in request.sequences:
            self.output_processor.finish(sequence, "abort")

    def has_unfinished_requests(self) -> bool:
        return bool(self.output_processor.unfinished)

    def step(self) -> bool:
        """Returns False if there was nothing to do. Outputs go to their requests' queues."""
        with self.profiler_range("stepgraph: schedule"):
            step = self.scheduler.schedule()

        if step:
            with self.profiler_range("stepgraph: launch"):
                self._launch(step)
        else:
            is_busy = self._end_failed_requests() or bool(self._in_flight)
            if not self.runner.run_dummy_batch_for_peers(is_busy):
                return False

        may_run_ahead = step and len(self._in_flight) < self.max_steps_in_flight
        if self._in_flight and not may_run_ahead:
            self._process_outputs()
        return True

    def drain(self) -> None:
        """Process every step in flight. The scheduler then knows all sampled tokens."""
        while self._in_flight:
            self._process_outputs()

    def notify_if_idle(self) -> None:
        if self.has_unfinished_requests():
            return
        if self._is_pipeline:  # the stages still owe each other the messages of steps in flight
            self.drain()
        for feature in self.features:
            feature.on_idle()

    def require_ready(self) -> None:
        """Raise an `EngineNotReadyError` if no step may run, as while asleep."""
        for feature in self.features:
            feature.require_ready()

    def warm_up(self) -> None:
        """Compile every kernel and capture every CUDA graph."""
        self.require_ready()
        # So many new objects would set off collections of the whole heap, at 0.2 s each.
        with gc_disabled():
            self.runner.warm_up(separate_sampler=any(x.may_need_host for x in self.features))
            for feature in self.features:
                feature.warm_up()

    def reset_kv_cache(self) -> None:
        """Forget all keys and values. Running requests will compute their tokens again."""
        self.drain()
        if self.scheduler.running:
            self.output_processor.requeue_all()
        self.scheduler.reset_prefix_cache()
        for feature in self.features:
            feature.on_cache_reset()

    def recover(self) -> None:
        """After an exception: drop the steps in flight and the KV cache, and requeue everything."""
        self._in_flight.clear()
        self._failures.take()
        self.runner.abandon_step()
        self.output_processor.requeue_all()
        self.reset_kv_cache()

    def _end_failed_requests(self) -> bool:
        """End those whose failure has left the step empty. Returns whether there were any."""
        causes = self._failures.take()
        if not causes:
            return False
        self.reset_kv_cache()  # one may have been admitted, for a step that now never runs
        for request_id, cause in causes.items():
            self.output_processor.fail_request(request_id, cause)
        return True

    def _launch(self, step: Step) -> None:
        """Queue the step's work on the device. Only steps that need earlier tokens wait."""
        features = self.features

        for scheduled in step.admitted:
            self.output_processor.admit(scheduled)
            for feature in features:
                feature.admit(scheduled.sequence)
        for feature in features:
            feature.before_step(step)

        host_features = [feature for feature in features if feature.needs_host(step)]
        if host_features and self._is_pipeline:
            # The last stage cannot process outputs while it waits for this step's activations.
            self.drain()
        has_prefill = step.num_decodes < len(step.slots)
        needs_all = has_prefill and any(x.needs_all_hidden_states(step) for x in features)
        graphs = self.runner.prepare(
            step, separate_sampler=bool(host_features), needs_all_hidden_states=needs_all
        )

        for feature in features:
            if feature.needs_tokens_before_forward(step):
                self.drain()
            feature.before_forward(step, self.scheduler)
        graphs.forward()

        if host_features:  # such as a grammar's masks, computed while the forward runs
            self.drain()
            for feature in host_features:
                with self.profiler_range(f"stepgraph: {type(feature).__name__}"):
                    feature.work_on_host(step, self.scheduler)
        if graphs.sample:
            graphs.sample()

        sampled = self.runner.fetch_tokens(step)
        handlers = []
        for feature in features:
            if handler := feature.after_step(step):
                handlers.append(handler)
        done = DeviceEvent(self.runner.device)
        self._in_flight.append(_StepInFlight(step, sampled, handlers, self._failures.take(), done))

    def _process_outputs(self) -> None:
        """Wait for the oldest step in flight, and record what it produced."""
        oldest = self._in_flight.popleft()
        step = oldest.step
        with self.profiler_range("stepgraph: wait for outputs"):
            oldest.done.wait()

        with self.profiler_range("stepgraph: record tokens"):
            output = StepOutput(oldest.sampled.reshape(-1, step.decode_query_len), [])
            if self.scheduler.draft_policy:
                num_sampled = (output.tokens > REJECTED).sum(1)
                num_drafts = (output.tokens > UNDRAFTED).sum(1) - 1
                self.scheduler.rollback_rejected_drafts(step, num_sampled, num_drafts)

            for request_id, cause in self._failures.on_any_rank(oldest.failed).items():
                self.output_processor.fail_request(request_id, cause)
            for handler in oldest.handlers:
                handler(output)
            for sequence, reason in output.finished:
                self.output_processor.finish(sequence, reason)

            # One draft position at a time, because any token may end its sequence.
            for tokens in output.tokens.T:
                has_token = step.is_sampling if step.decode_query_len == 1 else tokens > REJECTED
                rows = has_token & self.scheduler.active_row_mask(step)
                self.output_processor.append_tokens(step.slots[rows], tokens[rows])
