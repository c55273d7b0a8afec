"""The engine process's side: carrying out commands, and running steps between them."""

import contextlib
import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stepgraph.runtime.async_engine.channel import Channel, packed, unpacked
from stepgraph.runtime.async_engine.messages import (
    ENGINE,
    Abort,
    Accepted,
    Add,
    Call,
    Command,
    Event,
    Failure,
    NextTokens,
    Pause,
    Reply,
    Resume,
    Scale,
    Scaled,
)
from stepgraph.runtime.engine.feature import EngineNotReadyError
from stepgraph.runtime.executors.executor import Executor
from stepgraph.runtime.executors.worker import picklable

_INPUT_THREADS = 4
"""They tokenize, decode images, compile grammars and read adapters while steps run."""
_HEALTH_CHECK_SECONDS = 1.0


class EngineLoop:
    """Owns the requests that the client has added, and whether steps may run.

    Only the thread that calls `run` changes them. Other threads put their work in its inbox.
    """

    def __init__(self, executor: Executor[Any], channel: Channel) -> None:
        self._executor = executor
        self._channel = channel
        self._input_threads = ThreadPoolExecutor(_INPUT_THREADS, "stepgraph-input")
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._output_queue: deque[Any] = deque()
        self._delta_queue: deque[Any] = deque()
        self._is_closed = False

        # By the id of their `Add`, which is in one of these until its requests have ended.
        self._preparing: set[int] = set()
        self._held: dict[int, Add] = {}  # while paused, asleep, or without weights
        self._running: dict[int, set[Any]] = {}
        self._origins: dict[Any, tuple[int, int]] = {}  # each running request's id and position

        self._pause: Pause | None = None
        self._unanswered_pauses: list[Pause] = []
        self._is_ready = True  # False from an `EngineNotReadyError` until the next call
        self._num_calls = 0

    def run(self, commands: Any) -> None:
        """Until `commands` ends. An exception means that the engine is beyond use."""
        threading.Thread(target=self._read, args=[commands], daemon=True).start()
        while not self._is_closed:
            if self._can_step:
                self._step_until(self._has_news)
            else:
                self._wait_for_inbox()
            self._send_outputs()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            if self._unanswered_pauses:
                self._answer_pauses()

    @property
    def _can_step(self) -> bool:
        is_frozen = self._pause is not None and not self._pause.drains
        return bool(self._running) and self._is_ready and not is_frozen

    def _has_news(self) -> bool:
        has_output = self._delta_queue or self._executor.has_output(self._output_queue)
        return bool(has_output) or not self._inbox.empty()

    def _step_until(self, done: Callable[[], bool]) -> None:
        try:
            self._executor.run_until(done)
        except EngineNotReadyError:
            self._is_ready = False

    def _wait_for_inbox(self) -> None:
        try:
            work = self._inbox.get(timeout=_HEALTH_CHECK_SECONDS)
        except queue.Empty:
            self._executor.check_health()
        else:
            work()

    def _send_outputs(self) -> None:
        """Aborted requests are in the queues too, and no longer have an origin."""
        # Outputs are taken first, because other threads may add to both queues meanwhile.
        outputs = self._executor.take_outputs(self._output_queue)
        # These three are sent in this order, which keeps that of each sequence's deltas.
        events: list[Event] = []
        next_tokens: list[tuple[int, ...]] = []
        endings: list[Event] = []
        while self._delta_queue:
            request, delta = self._delta_queue.popleft()
            if not (origin := self._origins.get(request)):
                continue
            if delta.start and delta.logprobs is None and delta.end is None:
                for start, token_id in enumerate(delta.token_ids, delta.start):
                    next_tokens.append((*origin, delta.sequence_index, start, token_id))
            else:
                (endings if delta.end else events).append((*origin, tuple(delta)))
        for request, output in outputs:
            if origin := self._origins.pop(request, None):
                endings.append((*origin, output))
                siblings = self._running[origin[0]]
                siblings.remove(request)
                if not siblings:
                    del self._running[origin[0]]
        if events:
            self._channel.send(events)
        if next_tokens:
            self._channel.send(NextTokens(*zip(*next_tokens, strict=True)))
        if endings:
            self._channel.send(endings)

    def _read(self, commands: Any) -> None:
        try:
            for command in commands:
                self._dispatch(command)
        finally:
            self._inbox.put(self._close)

    def _dispatch(self, command: Command) -> None:
        match command:
            case Add():
                self._inbox.put(partial(self._preparing.add, command.id))
                self._input_threads.submit(self._prepare, command)
            case Abort():
                self._inbox.put(partial(self._abort, command.id))
            case Call(between_steps=False):
                self._input_threads.submit(self._call, command)
            case Call():
                self._inbox.put(partial(self._call_between_steps, command))
            case Pause():
                self._inbox.put(partial(self._start_pause, command))
            case Resume():
                self._inbox.put(partial(self._resume, command))
            case Scale():  # it takes long, so it must hold no input thread
                threading.Thread(target=self._scale, args=[command], daemon=True).start()

    def _close(self) -> None:
        self._is_closed = True

    def _prepare(self, add: Add) -> None:
        """In an input thread."""
        num_calls = self._num_calls
        outcome: list[Any] | Exception | None = None
        if not self._is_paused_for(add):
            try:
                with contextlib.suppress(EngineNotReadyError):
                    streamed = self._executor.info.generates
                    outcome = self._executor.prepare(unpacked(add.raw_requests), streamed)
            except Exception as error:
                outcome = error
        self._inbox.put(partial(self._admit, add, outcome, num_calls))

    def _admit(self, add: Add, outcome: list[Any] | Exception | None, num_calls: int) -> None:
        """`outcome` is None if the engine could not take requests after `num_calls` calls."""
        is_wanted = add.id in self._preparing
        self._preparing.discard(add.id)
        if isinstance(outcome, Exception):
            self._channel.send([(add.id, 0, failure(outcome))])
        elif outcome is not None and is_wanted and not self._is_paused_for(add):
            self._submit(add, outcome)
        else:
            if outcome:
                self._executor.end_call(outcome)
            if is_wanted:
                self._held[add.id] = add
                if num_calls != self._num_calls:  # one of them may have woken the engine
                    self._retry_held()

    def _submit(self, add: Add, requests: list[Any]) -> None:
        generates = self._executor.info.generates
        prompts = [(x.prompt, x.prompt_token_ids) for x in requests] if generates else []
        self._channel.send([(add.id, 0, Accepted(prompts))])
        self._running[add.id] = set(requests)
        self._origins |= {request: (add.id, position) for position, request in enumerate(requests)}
        delta_queue = self._delta_queue if generates else None
        self._executor.submit(requests, self._output_queue, delta_queue)

    def _is_paused_for(self, add: Add) -> bool:
        pause = self._pause
        return pause is not None and (add.id > pause.id or not pause.drains)

    def _retry_held(self) -> None:
        for _, add in sorted(self._held.items()):
            if not self._is_paused_for(add):
                del self._held[add.id]
                self._preparing.add(add.id)
                self._input_threads.submit(self._prepare, add)

    def _abort(self, add_id: int) -> None:
        self._preparing.discard(add_id)
        self._held.pop(add_id, None)
        if requests := list(self._running.pop(add_id, ())):
            for request in requests:
                del self._origins[request]
            self._executor.end_call(requests)
            if not self._running and self._is_ready:
                self._step_until(lambda: True)  # features finish their work when the engine idles

    def _call(self, call: Call) -> None:
        try:
            method, arguments, keywords = unpacked(call.call)
            results = self._executor.collective_rpc(method, *arguments, **keywords)
            reply: Reply | Failure = Reply(packed(results))
        except Exception as error:
            reply = failure(error)
        self._channel.send([(call.id, 0, reply)])

    def _scale(self, scale: Scale) -> None:
        try:
            num_replicas, drain_timeout = unpacked(scale.arguments)
            self._executor.scale(num_replicas, drain_timeout, takes_steps=False)
        except Exception as error:
            self._channel.send([(scale.id, 0, failure(error))])
        else:
            scaled = Scaled(self._executor.info.num_replicas)
            self._channel.send([(ENGINE, 0, scaled), (scale.id, 0, Reply(packed(None)))])

    def _call_between_steps(self, call: Call) -> None:
        self._call(call)
        self._after_change()

    def _after_change(self) -> None:
        self._send_outputs()
        self._num_calls += 1
        self._is_ready = True
        self._retry_held()

    def _start_pause(self, pause: Pause) -> None:
        # Requests that an earlier pause holds stay held.
        self._pause = self._pause._replace(drains=pause.drains) if self._pause else pause
        self._unanswered_pauses.append(pause)

    def _answer_pauses(self) -> None:
        pause = self._pause
        if pause and pause.drains:
            if self._can_step or any(add_id < pause.id for add_id in self._preparing):
                return
            self._pause = pause._replace(drains=False)  # what a sleep holds must not run on waking
        elif pause:
            self._executor.collective_rpc("drain")
            self._send_outputs()
        self._channel.send([(x.id, 0, Reply(packed(None))) for x in self._unanswered_pauses])
        self._unanswered_pauses.clear()

    def _resume(self, resume: Resume) -> None:
        self._pause = None
        self._after_change()
        self._channel.send([(resume.id, 0, Reply(packed(None)))])


def failure(error: Exception) -> Failure:
    sent = picklable(error)
    if not isinstance(error, ValueError):  # bad input is explained by its message
        sent.add_note(f"In the engine's process:\n{''.join(traceback.format_exception(error))}")
    return Failure(packed(sent))
