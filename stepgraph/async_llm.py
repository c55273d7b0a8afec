"""`AsyncLLM`, for programs that add and await requests from asyncio tasks."""

import contextlib
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Self

from stepgraph.async_controls import AsyncEngineControls
from stepgraph.config import EngineConfig, checks
from stepgraph.engine_args import EngineArgs
from stepgraph.inputs import PromptType, TextPairPrompt
from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import PoolingRequestOutput, RequestOutput
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.async_engine.client import AsyncEngineClient, EngineDeadError
from stepgraph.runtime.async_engine.stream import OutputStream
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.engine.tokenization import tokenization_options
from stepgraph.runtime.text.parsing.chats import check_parsers
from stepgraph.runtime.text.tokenizer import require_tokenizer
from stepgraph.sampling_params import SamplingParams
from stepgraph.vllm_model_config import vllm_model_config

__all__ = ["AsyncLLM", "AsyncLLMEngine", "EngineDeadError"]


class AsyncLLM(AsyncEngineControls):
    """An engine in a process of its own, which it owns. Make one with `from_engine_args`."""

    def __init__(self, vllm_config: EngineConfig) -> None:
        check_parsers(vllm_config)
        super().__init__(AsyncEngineClient(vllm_config))
        self._shutdown = weakref.finalize(self, self.client.close)
        self.model_config = vllm_model_config(vllm_config, self.client.info)
        streams = self.client.streams
        self.output_processor = SimpleNamespace(
            request_states=streams, get_num_unfinished_requests=streams.__len__
        )
        """What RL frameworks read of vLLM's: the unfinished requests by id, and their number."""

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        """Load the model, and capture every graph. `usage_context` has no effect."""
        return cls(engine_args.create_engine_config())

    @classmethod
    def from_vllm_config(
        cls,
        vllm_config: EngineConfig,
        usage_context: object = None,
        enable_log_requests: bool = False,
        disable_log_stats: bool = False,
    ) -> Self:
        """From the result of `create_engine_config`. The other arguments have no effect."""
        return cls(vllm_config)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        prompt_text: str | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield a request's outputs, shaped by `output_kind`. Cancelling the reader aborts it.

        Args:
            prompt, sampling_params, lora_request, tokenization_kwargs, priority: As for
                `LLM.generate`, but one of each.
            request_id: One that no unfinished request has.
            prompt_text: The outputs' `prompt`, for a prompt of token ids.
            trace_headers: Refused unless empty, since no traces are sent.
        """
        if not self.client.info.generates:
            raise ValueError('with runner="pooling" an engine cannot generate; call encode')
        if not isinstance(sampling_params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", sampling_params)
        raw = RawRequest(prompt, sampling_params.snapshot(), priority, lora_request)
        stream = self._add(request_id, raw, tokenization_kwargs, trace_headers)
        with contextlib.closing(stream):
            async for _, output in stream:
                output.prompt = output.prompt or prompt_text
                yield output

    async def encode(
        self,
        prompt: PromptType | TextPairPrompt,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yield the result of `pooling_params.task`, once. The arguments are as for `generate`."""
        if self.client.info.generates:
            raise ValueError('encode needs runner="pooling"')
        raw = RawRequest(prompt, pooling_params, priority, lora_request)
        stream = self._add(request_id, raw, tokenization_kwargs, trace_headers)
        with contextlib.closing(stream):
            async for _, output in stream:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End one request or several, with the finish reason "abort". Unknown ids are skipped."""
        self.client.abort([request_id] if isinstance(request_id, str) else request_id)

    def get_tokenizer(self) -> Any:
        """A copy of the engine's tokenizer, as transformers loads it."""
        return require_tokenizer(self.client.tokenizer).of_transformers()

    @property
    def tokenizer(self) -> Any:
        """The same, or None with `skip_tokenizer_init`."""
        return self.get_tokenizer() if self.client.tokenizer else None

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.client.info.tasks

    async def check_health(self) -> None:
        """Raise an `EngineDeadError` if the engine has failed or been shut down."""
        self.client.require_alive()

    @property
    def errored(self) -> bool:
        return self.client.is_dead

    @property
    def is_running(self) -> bool:
        return not self.client.is_dead

    def shutdown(self) -> None:
        """End the engine's process. Dropping the last reference does too."""
        self._shutdown()

    def _add(
        self, request_id: str, raw: RawRequest, tokenization_kwargs: Any, trace_headers: Any
    ) -> OutputStream:
        if trace_headers:
            raise ValueError("trace_headers is not supported: no traces are sent")
        raw = raw._replace(**tokenization_options(tokenization_kwargs))
        return self.client.add(checks.text("request_id", request_id), [raw])


AsyncLLMEngine = AsyncLLM
