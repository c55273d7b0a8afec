"""The outputs of requests that were added together, on their way to the task that reads them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepgraph.outputs import RequestOutput
from stepgraph.runtime.async_engine.channel import unpacked
from stepgraph.runtime.async_engine.messages import Accepted, Failure
from stepgraph.runtime.async_engine.ready_queue import ReadyQueue
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.generation.collector import OutputCollector
from stepgraph.runtime.request import SequenceDelta
from stepgraph.runtime.text.tokenizer import Tokenizer


class RequestAbortedError(RuntimeError):
    """A pooling request was aborted. Unlike a generation, it has no part to return."""


class OutputStream(AsyncIterator[tuple[int, Any]]):
    """Yields (a request's position, its next output). Owns what has arrived and is not yet read.

    It belongs to the event loop that made it. Its reader must `close` it.
    """

    def __init__(
        self,
        request_id: str,
        raw_requests: Sequence[RawRequest],
        tokenizer: Tokenizer | None,
        generates: bool,
        ready_queue: ReadyQueue,
        release: Callable[[bool], None],
    ) -> None:
        """`release` is called once, when no more events are wanted, with whether to abort."""
        self.request_id = request_id
        self.loop = asyncio.get_running_loop()
        self._raw_requests = raw_requests
        self._tokenizer = tokenizer
        self._generates = generates
        self._ready_queue = ready_queue
        self._release: Callable[[bool], None] | None = release
        self._accepted: Accepted | None = None
        self._collectors: list[OutputCollector] = []
        self._merged: dict[tuple[int, int], SequenceDelta] = {}  # not yet in a collector
        self._embeddings: dict[int, Any] = {}
        self._unread: dict[int, None] = {}  # the positions that have an output, in order
        self._unfinished = set(range(len(raw_requests)))
        self._error: BaseException | None = None
        self._changed = asyncio.Event()

    @property
    def num_held_sequences(self) -> int:
        """Those that the scheduler has not been given yet, as during a pause."""
        return sum(getattr(raw.params, "n", 1) for raw in self._raw_requests)

    async def prompt_lengths(self) -> list[int]:
        """Wait until the engine has checked the requests, and raise if it refuses one."""
        while self._accepted is None:
            await self._wait()
        return [len(token_ids) for _, token_ids in self._accepted.prompts]

    async def __anext__(self) -> tuple[int, Any]:
        while not self._unread:
            if not self._unfinished:
                raise StopAsyncIteration
            await self._wait()
        position = next(iter(self._unread))
        del self._unread[position]
        if self._generates:
            return position, self._collectors[position].take()
        return position, self._embeddings.pop(position)

    def put_token(self, position: int, index: int, start: int, token_id: int) -> None:
        """It runs for every token, so all other work waits for the reader's turn."""
        if delta := self._merged.get((position, index)):
            delta.token_ids[start - delta.start :] = (token_id,)
        else:
            self._merged[position, index] = SequenceDelta(index, start, [token_id])
            self._ready_queue.add(self._wake)

    def put(self, position: int, event: Any) -> None:
        if self._release is None:
            return
        self._collect_merged()
        if type(event) is tuple:
            delta = SequenceDelta._make(event)
            self._collect(position, delta)
            if delta.start:
                self._ready_queue.add(self._wake)
            else:  # a first token waits for no other stream
                self._wake()
            return
        if isinstance(event, Accepted):
            self._accept(event)
        elif isinstance(event, Failure):
            self.fail(unpacked(event.error))
        else:
            self._finish(position, event)
        self._changed.set()

    def fail(self, error: BaseException) -> None:
        if self._release:
            self._collect_merged()
            self._error = error
            self.close()
            self._changed.set()

    def abort(self) -> None:
        """End each request with the tokens that have arrived."""
        if self._release is None:
            return
        if not self._generates:
            self.fail(RequestAbortedError(f"the request {self.request_id!r} was aborted"))
            return
        if self._accepted is None:
            self._accept(Accepted([_given_prompt(raw.prompt) for raw in self._raw_requests]))
        self._collect_merged()
        self.close()
        for position in sorted(self._unfinished):
            self._collectors[position].abort()
            self._unread[position] = None
        self._unfinished.clear()
        self._changed.set()

    def close(self) -> None:
        """Abort what has not finished."""
        release, self._release = self._release, None
        if release:
            release(bool(self._unfinished))

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()

    def _wake(self) -> None:
        if self._release:
            self._collect_merged()
            if self._unread:
                self._changed.set()

    def _collect_merged(self) -> None:
        for (position, _), delta in self._merged.items():
            self._collect(position, delta)
        self._merged.clear()

    def _collect(self, position: int, delta: SequenceDelta) -> None:
        collector = self._collectors[position]
        collector.add(delta)
        if collector.has_output:
            self._unread[position] = None

    def _accept(self, accepted: Accepted) -> None:
        self._accepted = accepted
        self._collectors = [
            OutputCollector(self.request_id, text, ids, raw.params, self._tokenizer, raw.lora)
            for raw, (text, ids) in zip(self._raw_requests, accepted.prompts, strict=False)
        ]
        self._raw_requests = ()  # their images need not stay in memory

    def _finish(self, position: int, output: Any) -> None:
        if isinstance(output, RequestOutput):
            self._collectors[position].finish(output)
        else:
            output.request_id = self.request_id
            self._embeddings[position] = output
        self._unread[position] = None
        self._unfinished.remove(position)
        if not self._unfinished:
            self.close()


def _given_prompt(prompt: Any) -> tuple[str | None, np.ndarray]:
    """What is known of a prompt that the engine has not read: its text, and no tokens."""
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None, np.zeros(0, np.int32)
