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
from stepgraph.metrics import Metric, merge_reports
from stepgraph.models.loading.generation_config import default_sampling_params
from stepgraph.outputs import EmbeddingRequestOutput, RequestOutput
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.engine.raw_request import RawRequest, raw_requests
from stepgraph.runtime.executors.executor import Executor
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
        self._held: list[Executor[Any]] = [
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
        requests = self._prepare(prompts, sampling_params, priority, lora_request)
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
        requests = self._prepare(
            prompts, sampling_params, priority, lora_request, add_special_tokens=False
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
        if self.executor.info.generates:
            raise ValueError('embed needs LLM(runner="pooling")')
        max_length = self.max_model_len if truncate_prompt_tokens == -1 else truncate_prompt_tokens
        if max_length is not None:
            checks.integer("truncate_prompt_tokens", max_length, 1, self.max_model_len)
        params = PoolingParams() if pooling_params is None else pooling_params
        # Requests this brief leave no garbage, and searching for it would take a third of the call.
        with gc_disabled():
            raw = raw_requests(
                prompts,
                params,
                params_name="pooling_params",
                lora=lora_request,
                truncate_prompt_tokens=max_length,
            )
            return self._complete(self.executor.prepare(raw), use_tqdm)

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[str]:
        """Yield one completion's text as it comes. Dropping the iterator aborts the request."""
        raw = RawRequest(prompt, self._or_default(sampling_params), lora=lora_request)
        return self._stream(self.executor.prepare([raw], streamed=True))

    def generate_unordered(
        self,
        jobs: Iterable[tuple[PromptType, SamplingParams | None]],
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[tuple[int, RequestOutput | ValueError]]:
        """Yield (a job's position, its output) as each finishes, reading `jobs` only as needed.

        A job that is refused yields its error in place of an output, and the others go on.
        """
        upcoming = enumerate(jobs)
        window = 2 * self.executor.info.max_num_seqs  # so that a free slot always has a request
        running: dict[Any, int] = {}
        output_queue: deque[Any] = deque()
        try:
            while True:
                while len(running) < window and (job := next(upcoming, None)):
                    position, (prompt, params) = job
                    try:
                        (request,) = self._prepare([prompt], params, None, lora_request)
                    except ValueError as error:
                        yield position, error
                    else:
                        running[request] = position
                        self.executor.submit([request], output_queue)
                if not running:
                    return
                request, output = self.executor.next_output(output_queue)
                yield running.pop(request), output
        finally:
            self._end_call(list(running))

    def get_tokenizer(self) -> Any:
        return self._tokenizer.wrapped

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses."""
        return default_sampling_params(self.executor.info.default_sampling)

    @property
    def max_model_len(self) -> int:
        return self.executor.info.max_model_len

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
            get_diff_sampling_param=self.executor.info.default_sampling.copy,
        )
        return SimpleNamespace(model_config=model_config)

    def reset_prefix_cache(self) -> bool:
        self.executor.collective_rpc("reset_prefix_cache")
        return True

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back. Level 1 keeps the weights on the host; 2 drops them."""
        self.executor.collective_rpc("sleep", level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory for "weights", for the "kv_cache", or for both."""
        self.executor.collective_rpc("wake_up", tags)

    def is_sleeping(self) -> bool:
        return self.executor.collective_rpc("is_sleeping")[0]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> None:
        """Overwrite some or all weights in place, by their Hugging Face names."""
        self.executor.collective_rpc("load_weights", weights)

    def reload_weights(self, path: str | os.PathLike[str] | None = None) -> None:
        """Read all weights from a checkpoint: by default, the last one that was read.

        Without `path`, what `load_weights` has brought since a level-2 sleep stays.
        """
        self.executor.collective_rpc("reload_weights", path)

    def update_config(self, overrides: Mapping[str, Any]) -> None:
        """Change the `model`, `revision` or `load_format` that `reload_weights` reads."""
        self.executor.collective_rpc("update_config", overrides)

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
        return self.executor.collective_rpc(method, *checks.listed("args", args), **keywords)

    def get_metrics(self) -> list[Metric]:
        of_each_rank = self.executor.collective_rpc("metrics")
        return merge_reports(of_each_rank[:: self._config.ranks_per_replica])

    def warmup(self) -> None:
        """Compile every kernel and capture every graph now, not when a step first needs it."""
        self.executor.collective_rpc("warm_up")

    def explain(self, file: TextIO | None = None) -> None:
        """Print what was chosen and why, what was compiled and captured, and what it all cost."""
        print(self.executor.collective_rpc("explain")[0], file=file)

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Trace what happens in a `with` block, into a file that ui.perfetto.dev opens."""
        Path(path).write_bytes(b"")  # a bad path should fail before the work, not after it
        executor = self.executor
        executor.collective_rpc("start_profile")
        try:
            yield
        finally:
            if self._held:
                executor.collective_rpc("end_profile", os.path.abspath(path))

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
    def executor(self) -> Executor[Any]:
        """What runs the requests. For the project's own tests and benchmarks: it may change."""
        if not self._held:
            raise RuntimeError("this LLM is closed")
        return self._held[0]

    @property
    def _tokenizer(self) -> Tokenizer:
        if (tokenizer := self.executor.tokenizer()) is None:
            raise ValueError("there is no tokenizer, because skip_tokenizer_init is set")
        return tokenizer

    def _or_default(self, params: _Params) -> _Params:
        if not self.executor.info.generates:
            raise ValueError('with runner="pooling" an engine cannot generate; call embed')
        return self.get_default_sampling_params() if params is None else params

    @functools.cached_property
    def _chats(self) -> ChatRenderer:
        info = self.executor.info
        return ChatRenderer(
            self._tokenizer, info.max_model_len, info.chat_template, info.image_token
        )

    def _prepare(
        self,
        prompts: Any,
        params: _Params,
        priority: Sequence[int] | None = None,
        lora_request: object = None,
        add_special_tokens: bool = True,
    ) -> list[Any]:
        raw = raw_requests(
            prompts,
            self._or_default(params),
            params_name="sampling_params",
            priority=priority,
            lora=lora_request,
            add_special_tokens=add_special_tokens,
        )
        return self.executor.prepare(raw)

    def _complete(self, requests: list[Any], use_tqdm: _ProgressBar) -> list[Any]:
        output_queue: deque[Any] = deque()
        outputs: dict[Any, Any] = {}
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        generates = self.executor.info.generates
        title = "Generating" if generates else "Embedding"
        bar = make_bar(total=len(requests), desc=title, unit="prompt") if use_tqdm else None
        started = time.perf_counter()
        tokens = 0
        try:
            self.executor.submit(requests, output_queue)
            while len(outputs) < len(requests):
                request, output = self.executor.next_output(output_queue)
                outputs[request] = output
                tokens += output.metrics.num_generation_tokens if output.metrics else 0
                if bar is not None and generates:
                    speed = tokens / (time.perf_counter() - started)
                    bar.set_postfix_str(f"{speed:.0f} output tokens/s", refresh=False)
                if bar is not None:
                    bar.update()
        finally:
            self._end_call(requests)
            if bar is not None:
                bar.close()
        if not self._config.disable_log_stats:
            seconds = time.perf_counter() - started
            logger.info("%d requests, %d output tokens, %.2f s", len(requests), tokens, seconds)
        return [outputs[request] for request in requests]

    def _stream(self, requests: list[Any]) -> Iterator[str]:
        output_queue: deque[Any] = deque()
        try:
            self.executor.submit(requests, output_queue)
            sent = 0
            while text := self.executor.text_after(requests[0], sent):
                sent += len(text)
                yield text
            (completion,) = self.executor.next_output(output_queue)[1].outputs
        finally:
            self._end_call(requests)
        if completion.finish_reason == "error":
            raise RuntimeError(f"the request failed: {completion.stop_reason}")

    def _end_call(self, requests: list[Any]) -> None:
        if self._held:
            self.executor.end_call(requests)


def _close(held: list[Executor[Any]]) -> None:
    held.pop().close()
