"""The class that users hold."""

import contextlib
import functools
import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self, TextIO

from torch import Tensor
from tqdm import tqdm

from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.config import EngineConfig, checks
from stepgraph.inputs import PromptType
from stepgraph.lora.request import LoRARequest
from stepgraph.metrics import Metric, merged
from stepgraph.models.loading.generation_config import default_sampling_params
from stepgraph.outputs import EmbeddingRequestOutput, RequestOutput
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.assembly.build import Assembly
from stepgraph.runtime.engine.raw_request import RawRequest, raw_requests
from stepgraph.runtime.executors.executor import Executor, Ticket
from stepgraph.runtime.executors.multiproc import MultiprocExecutor
from stepgraph.runtime.executors.uniproc import UniprocExecutor
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import SamplingParams

__all__ = ["LLM"]

logger = logging.getLogger("stepgraph")

_Params = SamplingParams | Sequence[SamplingParams] | None
_Adapters = LoRARequest | Sequence[LoRARequest | None] | None
_CALLABLE = ("load_weights", "reload_weights", "update_config", "sleep", "wake_up")
_ProgressBar = bool | Callable[..., Any]


class LLM:
    """A model, loaded and ready to generate.

    `model` is a Hugging Face name or a folder. The other arguments are the fields of
    `stepgraph.config.EngineConfig`, and docs/reference.md explains them.
    """

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        if model is None:
            checks.refuse("model", "a name or a path", model)
        self._config = config = EngineConfig.from_arguments({"model": model, **arguments})
        # The finalizer empties this list, so nothing else may keep the executor.
        self._held: list[Executor] = [
            MultiprocExecutor(config) if config.starts_workers else UniprocExecutor(config)
        ]
        self._finalizer = weakref.finalize(self, _close, self._held)
        self._finalizer.atexit = config.starts_workers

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
        chat_template_content_format: str | None = "auto",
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
            **checks.mapping("chat_template_kwargs", chat_template_kwargs or {}),
        }
        prompts = self._chats.render(messages, options, chat_template_content_format or "auto")
        requests = self._requests(
            prompts, sampling_params, priority, lora_request, special_tokens=False
        )
        return self._complete(requests, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: _ProgressBar = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: _Adapters = None,
    ) -> list[EmbeddingRequestOutput]:
        """One vector for each prompt. `truncate_prompt_tokens=-1` cuts at `max_model_len`."""
        if self._executor.facts.generates:
            raise ValueError('embed needs LLM(runner="pooling")')
        most = self.max_model_len if truncate_prompt_tokens == -1 else truncate_prompt_tokens
        if most is not None:
            checks.integer("truncate_prompt_tokens", most, 1, self.max_model_len)
        params = PoolingParams() if pooling_params is None else pooling_params
        # Requests this brief leave no garbage, and searching for it would take a third of the call.
        with gc_disabled():
            jobs = raw_requests(prompts, params, None, lora_request, pools=True, truncate=most)
            return self._complete(self._executor.prepare(jobs), use_tqdm)

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[str]:
        """Yield one completion's text as it comes. Dropping the iterator aborts the request."""
        job = RawRequest(prompt, self._or_default(sampling_params), lora=lora_request)
        return self._stream(self._executor.prepare([job], streamed=True))

    def generate_unordered(
        self,
        jobs: Iterable[tuple[PromptType, SamplingParams | None]],
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[tuple[int, RequestOutput | ValueError]]:
        """Yield (a job's position, its output) as each finishes, reading `jobs` only as needed.

        A job that is refused yields its error in place of an output, and the others go on.
        """
        upcoming, window = enumerate(jobs), 2 * self._executor.facts.capacity
        running: dict[Ticket, int] = {}
        finished: deque[Ticket] = deque()
        try:
            while True:
                while len(running) < window and (job := next(upcoming, None)):
                    position, (prompt, params) = job
                    try:
                        (ticket,) = self._requests([prompt], params, None, lora_request)
                    except ValueError as error:
                        yield position, error
                    else:
                        running[ticket] = position
                        self._executor.submit([ticket], finished)
                if not running:
                    return
                ticket, output = self._executor.next_output(finished)
                yield running.pop(ticket), output
        finally:
            self._end_call(list(running))

    def get_tokenizer(self) -> Any:
        return self._tokenizer.wrapped

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses."""
        return default_sampling_params(self._executor.facts.default_sampling)

    @property
    def max_model_len(self) -> int:
        return self._executor.facts.max_model_len

    @property
    def llm_engine(self) -> SimpleNamespace:
        """Where programs written for vLLM look for `model_config`."""
        config = self._config
        tokenizer_revision = config.tokenizer_revision
        if tokenizer_revision is None and not config.tokenizer:
            tokenizer_revision = config.revision
        model_config = SimpleNamespace(
            tokenizer=config.tokenizer or config.model,
            tokenizer_revision=tokenizer_revision,
            trust_remote_code=config.trust_remote_code,
            max_model_len=self.max_model_len,
            logprobs_mode=config.logprobs_mode,
            get_diff_sampling_param=self._executor.facts.default_sampling.copy,
        )
        return SimpleNamespace(model_config=model_config)

    def reset_prefix_cache(self) -> bool:
        self._executor.call("reset_prefix_cache")
        return True

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back. Level 1 keeps the weights on the host; 2 drops them."""
        self._executor.call("sleep", level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory for "weights", for the "kv_cache", or for both."""
        self._executor.call("wake_up", tags)

    def is_sleeping(self) -> bool:
        return self._executor.call("is_sleeping")[0]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> None:
        """Overwrite some or all weights in place, by their Hugging Face names."""
        self._executor.call("load_weights", weights)

    def reload_weights(self, path: str | os.PathLike[str] | None = None) -> None:
        """Read all weights from a checkpoint: by default, the last one that was read.

        Without `path`, what `load_weights` has brought since a level-2 sleep stays.
        """
        self._executor.call("reload_weights", path)

    def update_config(self, overrides: Mapping[str, Any]) -> None:
        """Change the `model`, `revision` or `load_format` that `reload_weights` reads."""
        self._executor.call("update_config", overrides)

    def collective_rpc(
        self,
        method: str,
        timeout: None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """vLLM's way to call the methods for weights and sleep. Returns each worker's result."""
        checks.choice("timeout", timeout, [None])
        checks.choice("method", method, _CALLABLE)
        keywords = checks.mapping("kwargs", kwargs or {})
        return self._executor.call(method, *checks.listed("args", args), **keywords)

    def get_metrics(self) -> list[Metric]:
        ranks = self._config.tensor_parallel_size * self._config.pipeline_parallel_size
        return merged(self._executor.call("metrics")[::ranks])

    def warmup(self) -> None:
        """Compile every kernel and capture every graph now, not when a step first needs it."""
        self._executor.call("warm_up")

    def explain(self, file: TextIO | None = None) -> None:
        """Print what was chosen and why, what was compiled and captured, and what it all cost."""
        print(self._executor.call("explain")[0], file=file)

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Trace what happens in a `with` block, into a file that ui.perfetto.dev opens."""
        Path(path).write_bytes(b"")  # a bad path should fail before the work, not after it
        executor = self._executor
        executor.call("start_profile")
        try:
            yield
        finally:
            if self._held:
                executor.call("end_profile", os.path.abspath(path))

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
    def _executor(self) -> Executor:
        if not self._held:
            raise RuntimeError("this LLM is closed")
        return self._held[0]

    @property
    def _tokenizer(self) -> Tokenizer:
        if (tokenizer := self._executor.tokenizer()) is None:
            raise ValueError("there is no tokenizer, because skip_tokenizer_init is set")
        return tokenizer

    @property
    def _parts(self) -> Assembly:
        """For tests and benchmarks that look inside an engine in this process."""
        assert isinstance(self._executor, UniprocExecutor)
        return self._executor.parts

    def _or_default(self, params: _Params) -> _Params:
        if not self._executor.facts.generates:
            raise ValueError('with runner="pooling" an engine cannot generate; call embed')
        return self.get_default_sampling_params() if params is None else params

    @functools.cached_property
    def _chats(self) -> ChatRenderer:
        facts = self._executor.facts
        return ChatRenderer(
            self._tokenizer, facts.max_model_len, facts.chat_template, facts.image_token
        )

    def _requests(
        self,
        prompts: Any,
        params: _Params,
        priority: Sequence[int] | None = None,
        lora_request: object = None,
        special_tokens: bool = True,
    ) -> list[Any]:
        jobs = raw_requests(
            prompts, self._or_default(params), priority, lora_request, special_tokens
        )
        return self._executor.prepare(jobs)

    def _complete(self, tickets: list[Ticket], use_tqdm: _ProgressBar) -> list[Any]:
        finished: deque[Ticket] = deque()
        outputs: dict[Ticket, Any] = {}
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        generates = self._executor.facts.generates
        title = "Generating" if generates else "Embedding"
        bar = make_bar(total=len(tickets), desc=title, unit="prompt") if use_tqdm else None
        started, tokens = time.perf_counter(), 0
        try:
            self._executor.submit(tickets, finished)
            while len(outputs) < len(tickets):
                ticket, output = self._executor.next_output(finished)
                outputs[ticket] = output
                tokens += output.metrics.num_generation_tokens if output.metrics else 0
                if bar is not None and generates:
                    speed = tokens / (time.perf_counter() - started)
                    bar.set_postfix_str(f"{speed:.0f} output tokens/s", refresh=False)
                if bar is not None:
                    bar.update()
        finally:
            self._end_call(tickets)
            if bar is not None:
                bar.close()
        if not self._config.disable_log_stats:
            seconds = time.perf_counter() - started
            logger.info("%d requests, %d output tokens, %.2f s", len(tickets), tokens, seconds)
        return [outputs[ticket] for ticket in tickets]

    def _stream(self, tickets: list[Ticket]) -> Iterator[str]:
        finished: deque[Ticket] = deque()
        try:
            self._executor.submit(tickets, finished)
            sent = 0
            while text := self._executor.text_after(tickets[0], sent):
                sent += len(text)
                yield text
            (completion,) = self._executor.next_output(finished)[1].outputs
        finally:
            self._end_call(tickets)
        if completion.finish_reason == "error":
            raise RuntimeError(f"the request failed: {completion.stop_reason}")

    def _end_call(self, tickets: list[Ticket]) -> None:
        if self._held:
            self._executor.end_call(tickets)


def _close(held: list[Executor]) -> None:
    held.pop().close()
