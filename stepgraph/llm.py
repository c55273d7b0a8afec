"""The class that users hold."""

import contextlib
import gc
import logging
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self, TextIO

import torch
from torch import Tensor
from tqdm import tqdm

from stepgraph import checks
from stepgraph.assembly.build import Assembly, build
from stepgraph.chat import render_chats
from stepgraph.config import EngineConfig
from stepgraph.explanation import explanation
from stepgraph.inputs import PromptType
from stepgraph.lora.request import LoRARequest
from stepgraph.metrics import Metric
from stepgraph.outputs import RequestOutput
from stepgraph.runtime.requests import Request
from stepgraph.runtime.results import request_output
from stepgraph.sampling_params import SamplingParams

__all__ = ["LLM"]

logger = logging.getLogger("stepgraph")

_Params = SamplingParams | Sequence[SamplingParams] | None
_Adapters = LoRARequest | Sequence[LoRARequest | None] | None
_ProgressBar = bool | Callable[..., Any]


class LLM:
    """A model, loaded and ready to generate in this process.

    `model` is a Hugging Face name or a folder. The other arguments are the fields of
    `stepgraph.config.EngineConfig`, and docs/reference.md explains them.
    """

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        if model is None:
            checks.refuse("model", "a name or a path", model)
        # The finalizer empties this list, so nothing else may keep the assembly.
        self._held = [build(EngineConfig.from_arguments({"model": model, **arguments}))]
        self._finalizer = weakref.finalize(self, _dismantle, self._held)
        self._finalizer.atexit = False

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: _Params = None,
        *,
        use_tqdm: _ProgressBar = True,
        lora_request: _Adapters = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. Results are in the prompts' order; a lower priority runs first."""
        requests = self._requests(prompts, sampling_params, priority, lora_request)
        return self._complete(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: _Params = None,
        use_tqdm: _ProgressBar = True,
        lora_request: _Adapters = None,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        texts = render_chats(self.get_tokenizer(), messages, **options)
        # The template has already written BOS, if the model wants one.
        requests = self._requests(texts, sampling_params, priority, lora_request, False)
        return self._complete(requests, use_tqdm)

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[str]:
        """Yield one completion's text as it comes. Dropping the iterator aborts the request."""
        (request,) = self._requests([prompt], sampling_params, None, lora_request)
        if request.params.n != 1:
            raise ValueError("stream gives one completion, so n must be 1")
        if request.sequences[0].text is None:
            raise ValueError("stream gives text, so it needs a tokenizer and detokenize=True")
        return self._stream(request)

    def generate_unordered(
        self,
        jobs: Iterable[tuple[PromptType, SamplingParams | None]],
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[tuple[int, RequestOutput | ValueError]]:
        """Yield (a job's position, its output) as each finishes, reading `jobs` only as needed.

        A job that is refused yields its error in place of an output, and the others go on.
        """
        upcoming, window = enumerate(jobs), 2 * self._parts.plan.limits.max_num_seqs
        running: dict[Request, int] = {}
        finished: deque[Request] = deque()
        try:
            while True:
                while len(running) < window and (job := next(upcoming, None)):
                    position, (prompt, params) = job
                    try:
                        (request,) = self._requests([prompt], params, None, lora_request)
                    except ValueError as error:
                        yield position, error
                    else:
                        running[request], request.on_finish = position, finished.append
                        self._parts.engine.submit([request])
                if not running:
                    return
                self._parts.engine.run_until(lambda: finished)
                request = finished.popleft()
                yield running.pop(request), self._output(request)
        finally:
            self._abort(list(running))

    def get_tokenizer(self) -> Any:
        if self._parts.tokenizer is None:
            raise ValueError("there is no tokenizer, because skip_tokenizer_init is set")
        return self._parts.tokenizer.wrapped

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses."""
        return SamplingParams(**self._parts.defaults.sampling)

    @property
    def max_model_len(self) -> int:
        return self._parts.plan.limits.max_model_len

    @property
    def llm_engine(self) -> SimpleNamespace:
        """Where programs written for vLLM look for `model_config.max_model_len`."""
        return SimpleNamespace(model_config=SimpleNamespace(max_model_len=self.max_model_len))

    def reset_prefix_cache(self) -> bool:
        with self._parts.engine.exclusive():
            self._parts.engine.scheduler.pool.forget_prefixes()
        return True

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back. Level 1 keeps the weights on the host; 2 drops them."""
        self._parts.controls.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory for "weights", for the "kv_cache", or for both."""
        self._parts.controls.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._parts.controls.is_sleeping

    def load_weights(self, weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> None:
        """Overwrite some or all weights in place, by their Hugging Face names."""
        self._parts.controls.load_weights(weights)

    def reload_weights(self, path: str | os.PathLike[str] | None = None) -> None:
        """Read all weights from a checkpoint: by default, the last one that was read.

        Without `path`, what `load_weights` has brought since a level-2 sleep stays.
        """
        self._parts.controls.reload_weights(path)

    def update_config(self, overrides: Mapping[str, Any]) -> None:
        """Change the `model`, `revision` or `load_format` that `reload_weights` reads."""
        self._parts.controls.update_config(overrides)

    def collective_rpc(
        self,
        method: str,
        timeout: None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """vLLM's way to call the methods for weights and sleep. Returns each worker's result."""
        checks.choice("timeout", timeout, [None])
        return [self._parts.controls.call(method, args, kwargs or {})]

    def get_metrics(self) -> list[Metric]:
        return self._parts.engine.progress.metrics()

    def warmup(self) -> None:
        """Compile every kernel and capture every graph now, not when a step first needs it."""
        self._parts.engine.warm_up()

    def explain(self, file: TextIO | None = None) -> None:
        """Print what was chosen and why, what was compiled and captured, and what it all cost."""
        print(explanation(self._parts), file=file)

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Trace what happens in a `with` block, into a file that ui.perfetto.dev opens."""
        Path(path).write_bytes(b"")  # a bad path should fail before the work, not after it
        profiler, usual = torch.profiler.profile(acc_events=True), self._parts.engine.phase
        self._parts.engine.phase = torch.profiler.record_function
        try:
            with profiler:
                yield
        finally:
            profiler.export_chrome_trace(os.fspath(path))
            if self._held:
                self._parts.engine.phase = usual

    def close(self) -> None:
        """Give all memory back. Leaving a `with` block or dropping the last reference does too."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    @property
    def _parts(self) -> Assembly:
        if not self._held:
            raise RuntimeError("this LLM is closed")
        return self._held[0]

    def _requests(
        self,
        prompts: Any,
        params: _Params,
        priority: Sequence[int] | None = None,
        lora_request: object = None,
        special_tokens: bool = True,
    ) -> list[Request]:
        self._parts.engine.require_ready()
        single = isinstance(prompts, str | Mapping)
        prompts = [prompts] if single else checks.listed("prompts", prompts)
        if params is None:
            params = self.get_default_sampling_params()
        with self._parts.engine.phase("stepgraph: check and tokenize"):
            return self._parts.intake.requests(
                prompts,
                _one_each("sampling_params", params, len(prompts)),
                _one_each("priority", 0 if priority is None else priority, len(prompts)),
                _one_each("lora_request", lora_request, len(prompts)),
                special_tokens,
            )

    def _output(self, request: Request) -> RequestOutput:
        with self._parts.engine.phase("stepgraph: build outputs"):
            return request_output(request, self._parts.tokenizer)

    def _complete(self, requests: list[Request], use_tqdm: _ProgressBar) -> list[RequestOutput]:
        finished: deque[Request] = deque()
        for request in requests:
            request.on_finish = finished.append
        outputs: dict[Request, RequestOutput] = {}
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        bar = make_bar(total=len(requests), desc="Generating", unit="prompt") if use_tqdm else None
        started, tokens = time.perf_counter(), 0
        try:
            self._parts.engine.submit(sorted(requests, key=_longest_first))
            while len(outputs) < len(requests):
                self._parts.engine.run_until(lambda: finished)
                request = finished.popleft()
                outputs[request] = self._output(request)
                tokens += request.metrics.num_generation_tokens
                if bar is not None:
                    speed = tokens / (time.perf_counter() - started)
                    bar.set_postfix_str(f"{speed:.0f} output tokens/s", refresh=False)
                    bar.update()
        finally:
            self._abort(requests)
            if bar is not None:
                bar.close()
        if not self._parts.config.disable_log_stats:
            seconds = time.perf_counter() - started
            logger.info("%d requests, %d output tokens, %.2f s", len(requests), tokens, seconds)
        return [outputs[request] for request in requests]

    def _stream(self, request: Request) -> Iterator[str]:
        (sequence,) = request.sequences
        text, sent = sequence.text, 0
        assert text is not None
        sequence.watched = True
        try:
            self._parts.engine.submit([request])
            while not request.finished or sent < text.settled_length():
                self._parts.engine.run_until(
                    lambda sent=sent: request.finished or text.settled_length() > sent  # type: ignore[misc]
                )
                start, sent = sent, text.settled_length()
                if sent > start:
                    yield text.text[start:sent]
        finally:
            self._abort([request])
        if sequence.finish_reason == "error":
            raise RuntimeError(f"the request failed: {sequence.stop_reason}")

    def _abort(self, requests: list[Request]) -> None:
        if self._held:
            self._parts.engine.abort(requests)


def _longest_first(request: Request) -> float:
    """A call lasts until its last request ends, so those that may run longest start first."""
    return -(request.params.max_tokens or math.inf)


def _one_each(name: str, given: Any, count: int) -> list[Any]:
    if not hasattr(given, "__len__") or isinstance(given, str | Mapping):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts")
    return list(given)


def _dismantle(held: list[Assembly]) -> None:
    device = held[0].plan.device
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # steps that ran ahead still use the memory
    held.pop().cleanup.close()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
