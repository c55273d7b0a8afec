"""The caller's side of an engine in another process: adding requests, and awaiting replies."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from stepgraph.config import EngineConfig
from stepgraph.runtime.async_engine import process as engine_main
from stepgraph.runtime.async_engine.channel import Channel, packed, unpacked
from stepgraph.runtime.async_engine.messages import (
    ENGINE,
    Abort,
    Add,
    Call,
    Command,
    Event,
    Failure,
    NextTokens,
    Pause,
    Resume,
    Scale,
    Scaled,
)
from stepgraph.runtime.async_engine.ready_queue import ReadyQueue
from stepgraph.runtime.async_engine.stream import OutputStream
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.executors.executor import EngineInfo, Method
from stepgraph.runtime.executors.processes import describe_exit, start_module
from stepgraph.runtime.executors.worker_setup import RegisteredCode
from stepgraph.runtime.text.tokenizer import Tokenizer

_EXIT_SECONDS = 10


class EngineDeadError(RuntimeError):
    """The engine has failed or been shut down, and takes no more requests."""


class _PendingReply:
    """The counterpart of an `OutputStream` for a command with one reply."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.future: asyncio.Future[bytes] = self.loop.create_future()

    def put(self, position: int, event: Any) -> None:
        if isinstance(event, Failure):
            self.fail(unpacked(event.error))
        elif not self.future.done():
            self.future.set_result(event.result)

    def fail(self, error: BaseException) -> None:
        if not self.future.done():
            self.future.set_exception(error)


_Receiver = OutputStream | _PendingReply


class AsyncEngineClient:
    """Owns the engine's process, and a thread that hands its events to those who await them.

    It belongs to no event loop: any number may use it, at once or one after another.
    """

    def __init__(self, config: EngineConfig) -> None:
        """Returns once the engine is ready for requests."""
        if config.distributed_executor_backend == "external_launcher":
            raise ValueError(
                'an async engine starts its own ranks, so it cannot use "external_launcher"'
            )
        self.config = config
        self.streams: dict[str, OutputStream] = {}
        """Those that are unfinished, by request id."""
        self._receivers: dict[int, _Receiver] = {}
        self._ready_queues: dict[asyncio.AbstractEventLoop, ReadyQueue] = {}
        self._ids = itertools.count()
        self._sending = threading.RLock()  # commands leave in the order of their ids
        self._death: tuple[str, BaseException | None] | None = None  # a message, and its cause
        self._owner = os.getpid()

        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        setup = packed((config, RegisteredCode.needed_by(config), device))
        ours, theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] = start_module(engine_main.__name__, theirs, {})
        self._channel = Channel(ours)
        try:
            self._channel.send(setup)
            messages = self._channel.receive()
            self.info = self._wait_for_start(messages)
            # Only now, so that the engine reports a bad model and fills the cache.
            self.tokenizer = Tokenizer.of_remote_engine(config, self.info.architecture)
        except BaseException:
            self._process.kill()
            self.close()
            raise
        name = "stepgraph-receive"
        threading.Thread(target=self._read, args=[messages], name=name, daemon=True).start()

    @property
    def is_dead(self) -> bool:
        return self._death is not None

    def require_alive(self) -> None:
        if self._death:
            raise self._dead_error()

    def add(self, request_id: str, raw_requests: Sequence[RawRequest]) -> OutputStream:
        """The caller must not change the requests' params afterwards."""
        data = packed(list(raw_requests))
        with self._sending:
            if request_id in self.streams:
                raise ValueError(f"the request_id {request_id!r} is in use")
            add = Add(next(self._ids), data)
            release = partial(self._release, request_id, add.id)
            ready_queue = self._ready_queue()
            stream = OutputStream(
                request_id, raw_requests, self.tokenizer, self.info.generates, ready_queue, release
            )
            self._send(add, stream)
            self.streams[request_id] = stream
        return stream

    def abort(self, request_ids: Iterable[str]) -> None:
        """Ids that have finished are ignored."""
        for stream in filter(None, map(self.streams.get, list(request_ids))):
            if stream.loop is asyncio.get_running_loop():
                stream.abort()
            elif not _call_in(stream.loop, stream.abort):
                stream.close()

    async def call(self, method: Method, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Each rank's result. The method runs between two steps."""
        data = packed((method, arguments, keywords))
        return await self._ask(partial(Call, call=data))

    async def call_beside_steps(self, method: str, /, *arguments: Any) -> list[Any]:
        """For a method that needs no sole use of the engine."""
        data = packed((method, arguments, {}))
        return await self._ask(partial(Call, call=data, between_steps=False))

    async def pause(self, drains: bool) -> None:
        await self._ask(partial(Pause, drains=drains))

    async def resume(self) -> None:
        await self._ask(Resume)

    async def scale(self, num_replicas: int, drain_timeout: float) -> None:
        await self._ask(partial(Scale, arguments=packed((num_replicas, drain_timeout))))

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child
            return
        self._die("the engine has been shut down")
        self._channel.close(timeout=0)
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _ready_queue(self) -> ReadyQueue:
        """The running loop's. Those of closed loops are dropped, with the streams left in them."""
        loop = asyncio.get_running_loop()
        if loop not in self._ready_queues:
            open_loops = {x: queue for x, queue in self._ready_queues.items() if not x.is_closed()}
            self._ready_queues = open_loops | {loop: ReadyQueue()}
        return self._ready_queues[loop]

    def _wait_for_start(self, messages: Iterator[list[Event]]) -> EngineInfo:
        for ((_, _, event),) in messages:
            if isinstance(event, Failure):
                raise unpacked(event.error)
            return unpacked(event.result)
        raise EngineDeadError(self._describe_exit())

    async def _ask(self, make_command: Callable[[int], Command]) -> Any:
        reply = _PendingReply()
        with self._sending:
            command = make_command(next(self._ids))
            self._send(command, reply)
        try:
            return unpacked(await reply.future)
        finally:
            self._receivers.pop(command.id, None)

    def _send(self, command: Command, receiver: _Receiver) -> None:
        self.require_alive()
        self._receivers[command.id] = receiver
        self._channel.send(command)

    def _release(self, request_id: str, add_id: int, aborts: bool) -> None:
        with self._sending:
            del self._receivers[add_id], self.streams[request_id]
        if aborts and not self._death:
            self._channel.send(Abort(add_id))

    def _read(self, messages: Iterator[list[Event] | NextTokens]) -> None:
        try:
            for message in messages:
                if isinstance(message, NextTokens):
                    self._hand_out_tokens(message)
                else:
                    self._hand_out(message)
        except Exception as error:
            self._die(f"the engine's output cannot be read: {error!r}", error)
        else:
            self._die(self._describe_exit())

    def _hand_out(self, events: list[Event]) -> None:
        """One wake-up for each event loop, however many of its requests a step had."""
        by_loop = defaultdict(list)
        for command_id, position, event in events:
            if receiver := self._receivers.get(command_id):
                by_loop[receiver.loop].append((receiver, position, event))
            elif isinstance(event, Scaled):
                self.config = self.config.with_replicas(event.num_replicas)
            elif command_id == ENGINE:
                cause = unpacked(event.error)
                self._die(f"the engine has failed: {cause!r}", cause)
        for loop, deliveries in by_loop.items():
            _call_in(loop, partial(_deliver, deliveries))

    def _hand_out_tokens(self, tokens: NextTokens) -> None:
        streams = list(map(self._receivers.get, tokens.ids))
        for loop in {stream.loop for stream in streams if stream}:
            _call_in(loop, partial(_deliver_tokens, streams, tokens))

    def _die(self, message: str, cause: BaseException | None = None) -> None:
        with self._sending:
            self._death = self._death or (message, cause)
            receivers = list(self._receivers.values())
        for receiver in receivers:
            _call_in(receiver.loop, partial(receiver.fail, self._dead_error()))

    def _dead_error(self) -> EngineDeadError:
        assert self._death
        error = EngineDeadError(self._death[0])
        error.__cause__ = self._death[1]
        return error

    def _describe_exit(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return f"the engine's process died ({describe_exit(self._process.wait(_EXIT_SECONDS))})"
        return "the engine's process has stopped responding"


def _deliver(deliveries: list[tuple[_Receiver, int, Any]]) -> None:
    for receiver, position, event in deliveries:
        try:
            receiver.put(position, event)
        except Exception as error:  # the other requests must still get theirs
            receiver.fail(error)


def _deliver_tokens(streams: list[Any], tokens: NextTokens) -> None:
    loop = asyncio.get_running_loop()
    for stream, _, position, index, start, token_id in zip(streams, *tokens, strict=True):
        if stream and stream.loop is loop:
            stream.put_token(position, index, start, token_id)


def _call_in(loop: asyncio.AbstractEventLoop, function: Callable[[], None]) -> bool:
    """False if the loop has been closed."""
    try:
        loop.call_soon_threadsafe(function)
    except RuntimeError:
        return False
    return True
