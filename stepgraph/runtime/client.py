"""The caller's side of an engine: submitting one call's requests, and waiting for them."""

import contextlib
import functools
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from tqdm import tqdm

from stepgraph.compile.thread_pool import ThreadPool
from stepgraph.config import EngineConfig
from stepgraph.outputs import RequestOutput
from stepgraph.runtime.engine.closable_lock import CLOSED
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.executors.executor import Executor
from stepgraph.runtime.executors.uniproc import UniprocExecutor
from stepgraph.runtime.generation.collector import OutputCollector
from stepgraph.runtime.multimodal.images.input import image_threads
from stepgraph.runtime.multimodal.images.snapshot import snapshot_with_images
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger("stepgraph")

UseTqdm = bool | Callable[..., Any]
"""Whether to show a progress bar, or a function that makes one from tqdm's arguments."""
_PREPARED_AT_ONCE = 1024


class EngineClient:
    """Owns an executor, which it closes when it is closed or dropped itself.

    Its methods take requests that `Executor.prepare` made, and block. However a call ends, those of
    its requests that have not finished are aborted.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._log_stats = not config.disable_log_stats
        # Closing empties this list to free the engine's memory, so nothing else may keep the
        # executor: not even a local variable of a suspended generator.
        self._held: list[Executor[Any]] = [start_executor(config)]
        self._finalizer = weakref.finalize(self, _close, self._held)
        self._finalizer.atexit = config.starts_workers

    @property
    def executor(self) -> Executor[Any]:
        if not self._held:
            raise RuntimeError(CLOSED)
        return self._held[0]

    @property
    def is_closed(self) -> bool:
        return not self._held

    def close(self) -> None:
        self._finalizer()
        vars(self).pop("_image_threads", None)  # its threads end with it

    def scale(self, num_replicas: int, drain_timeout: float) -> None:
        executor = self.executor
        try:
            executor.scale(num_replicas, drain_timeout, takes_steps=True)
        finally:  # Ctrl-C may come once the change is made
            self.config = self.config.with_replicas(executor.info.num_replicas)

    def describe(self) -> str:
        """The model and its main settings, in one line. It does not wait for the engine."""
        config = self.config
        if self.is_closed:
            return f"{config.model!r}, closed"
        info = self.executor.info
        parts = [repr(config.model), info.weights, f"max_model_len={info.max_model_len}"]
        if not info.generates:
            parts.append("runner='pooling'")
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
            if getattr(config, name) > 1:
                parts.append(f"{name}={getattr(config, name)}")
        return ", ".join(parts)

    def run(self, requests: list[Any], use_tqdm: UseTqdm) -> list[Any]:
        """The outputs of all requests, in their order."""
        return self._run(iter([requests]), len(requests), use_tqdm)

    def prepare_and_run(self, raw_requests: list[RawRequest], use_tqdm: UseTqdm) -> list[Any]:
        """`run`, while a thread prepares the later requests. For short ones that takes as long.

        That thread runs far ahead, so a request that is refused still ends the call early.
        """
        size = max(_PREPARED_AT_ONCE, self.executor.info.max_num_seqs)
        is_alone = self.config.world_size == 1 and not self.config.starts_workers
        if len(raw_requests) <= size or not is_alone:  # ranks prepare between the same two steps
            return self.run(self.executor.prepare(raw_requests), use_tqdm)
        chunks = [raw_requests[start : start + size] for start in range(0, len(raw_requests), size)]
        with contextlib.closing(_PreparedAhead(self.executor.prepare, chunks)) as prepared:
            return self._run(prepared, len(raw_requests), use_tqdm)

    def _run(self, chunks: Iterator[list[Any]], count: int, use_tqdm: UseTqdm) -> list[Any]:
        """Chunks join by count and not by time, so that equal calls have equal steps."""
        output_queue: deque[Any] = deque()
        requests: list[Any] = []
        outputs: dict[Any, Any] = {}
        info = self.executor.info
        progress = _Progress(count, use_tqdm, info.generates)
        try:
            while len(outputs) < count:
                if len(requests) < count and len(requests) - len(outputs) < info.max_num_seqs:
                    chunk = next(chunks)
                    requests += chunk
                    self.executor.submit(chunk, output_queue)
                request, output = self.executor.next_output(output_queue)
                outputs[request] = output
                progress.add(output)
        finally:
            self._end_call(requests)
            progress.close()
        if self._log_stats:
            progress.log_summary()
        return [outputs[request] for request in requests]

    def stream(self, raw: RawRequest) -> Generator[str, None, RequestOutput]:
        """Check a request now. The result yields its text in pieces, and returns its output."""
        (request,) = self.executor.prepare([raw], streamed=True)
        try:
            params = _streamable(raw.params, self.executor.tokenizer())
        except ValueError:
            self._end_call([request])
            raise
        collector = OutputCollector(
            str(request.id),
            request.prompt,
            request.prompt_token_ids,
            params,
            self.executor.tokenizer(),
            raw.lora,
        )
        return self._pieces(request, collector)

    def _pieces(
        self, request: Any, collector: OutputCollector
    ) -> Generator[str, None, RequestOutput]:
        output_queue: deque[Any] = deque()
        delta_queue: deque[Any] = deque()
        num_sent = 0
        try:
            self.executor.submit([request], output_queue, delta_queue)
            while not collector.is_finished:
                self.executor.run_until(lambda: delta_queue or output_queue)
                while delta_queue:
                    collector.add(delta_queue.popleft()[1])
                if output_queue:
                    collector.finish(self.executor.next_output(output_queue)[1])
                output = collector.take()
                if text := output.outputs[0].text[num_sent:]:
                    num_sent += len(text)
                    yield text
        finally:
            self._end_call([request])
        return output

    def prepare_job(self, raw: RawRequest) -> Any:
        """One job's request. If a thread is to decode its images first, a `Future` of that."""
        # Several ranks must prepare their requests in one order.
        if self.executor.info.modality == "image" and self.config.world_size == 1:
            snapshot = snapshot_with_images(raw)
            if snapshot is not None:
                return self._image_threads.submit(self._prepare_one, snapshot)
        return self._prepare_one(raw)

    def _prepare_one(self, raw: RawRequest) -> Any:
        (request,) = self.executor.prepare([raw])
        return request

    @functools.cached_property
    def _image_threads(self) -> ThreadPool:
        return image_threads("stepgraph image jobs")

    def run_unordered(
        self, jobs: Iterable[Any], prepare: Callable[[Any], Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yield (a job's position, its output) as each finishes, reading `jobs` as needed.

        `prepare` makes a request of a job, or a `Future` of one. Its `ValueError` is the output.
        """
        upcoming = enumerate(jobs)
        window = 2 * self.executor.info.max_num_seqs  # so that a free slot always has a request
        positions: dict[Any, int] = {}  # of the unfinished requests
        output_queue: deque[Any] = deque()

        def submit(position: int, request: Any) -> None:
            positions[request] = position
            self.executor.submit([request], output_queue)

        try:
            while True:
                # Preparing several requests in a row keeps the CPU's caches warm, and threads busy.
                refills = window - len(positions) > window // 32
                in_threads: list[tuple[int, Future[Any]]] = []
                while refills and len(positions) + len(in_threads) < window:
                    numbered = next(upcoming, None)
                    if numbered is None:
                        break
                    position, job = numbered
                    try:
                        request = prepare(job)
                    except ValueError as error:
                        yield position, error
                        continue
                    if isinstance(request, Future):
                        in_threads.append((position, request))
                    else:
                        submit(position, request)
                for position, future in in_threads:
                    try:
                        submit(position, future.result())
                    except ValueError as error:
                        yield position, error
                if in_threads and not positions:  # all were refused, and more may follow
                    continue
                if not positions:
                    return
                request, output = self.executor.next_output(output_queue)
                yield positions.pop(request), output
        finally:
            self._end_call(list(positions))

    def _end_call(self, requests: list[Any]) -> None:
        if not self.is_closed:
            self.executor.end_call(requests)


class _PreparedAhead(Iterator[list[Any]]):
    """Owns a thread that prepares all chunks of requests, without waiting for their reader."""

    def __init__(
        self, prepare: Callable[[list[RawRequest]], list[Any]], chunks: list[list[RawRequest]]
    ) -> None:
        self._prepare = prepare
        self._error: Exception | None = None
        self._is_closed = False
        self._thread = ThreadPool(1, "stepgraph-input")
        self._results = self._thread.map(self._prepare_chunk, chunks)

    def __next__(self) -> list[Any]:
        requests = next(self._results)
        if self._error:  # also that of a later chunk
            raise self._error
        return requests

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()

    def _prepare_chunk(self, chunk: list[RawRequest]) -> list[Any]:
        try:
            return [] if self._error or self._is_closed else self._prepare(chunk)
        except Exception as error:
            self._error = error
            return []


class _Progress:
    """Owns one call's count of output tokens, and its progress bar if it has one."""

    def __init__(self, num_requests: int, use_tqdm: UseTqdm, generates: bool) -> None:
        self._num_requests = num_requests
        self._generates = generates
        self._bar = None
        if use_tqdm:
            make_bar = use_tqdm if callable(use_tqdm) else tqdm
            title = "Generating" if generates else "Pooling"
            self._bar = make_bar(total=num_requests, desc=title, unit="prompt")
        self._start_time = time.perf_counter()
        self._num_tokens = 0

    def add(self, output: Any) -> None:
        if output.metrics:
            self._num_tokens += output.metrics.num_generation_tokens
        if self._bar is None:
            return
        if self._generates:
            speed = self._num_tokens / (time.perf_counter() - self._start_time)
            self._bar.set_postfix_str(f"{speed:.0f} output tokens/s", refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def log_summary(self) -> None:
        seconds = time.perf_counter() - self._start_time
        message = "%d requests, %d output tokens, %.2f s"
        logger.info(message, self._num_requests, self._num_tokens, seconds)


def _streamable(given: SamplingParams, tokenizer: Tokenizer | None) -> SamplingParams:
    if given.n not in (1, None):
        raise ValueError("stream gives one completion, so n must be 1")
    if given.max_tokens == 0:
        raise ValueError("stream gives text, so max_tokens must be at least 1")
    params = given.snapshot()
    if tokenizer is None or not params.detokenize:
        raise ValueError("stream gives text, so it needs a tokenizer and detokenize=True")
    params.output_kind = RequestOutputKind.CUMULATIVE
    return params


def start_executor(config: EngineConfig) -> Executor[Any]:
    if not config.starts_workers:
        return UniprocExecutor(config)
    # Imported here, so that an engine of one rank starts without them.
    from stepgraph.runtime.elastic.executor import ElasticExecutor
    from stepgraph.runtime.executors.multiproc import MultiprocExecutor

    return ElasticExecutor(config) if config.enable_elastic_ep else MultiprocExecutor(config)


def _close(held: list[Executor[Any]]) -> None:
    held.pop().close()
