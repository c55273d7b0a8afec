"""`LLMEngine`, for a program that adds requests and takes the steps itself."""

import functools
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

from stepgraph.config import EngineConfig, checks
from stepgraph.engine_args import EngineArgs
from stepgraph.engine_controls import EngineControls
from stepgraph.inputs import PromptType
from stepgraph.lora.request import LoRARequest
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.client import EngineClient
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.engine.tokenization import tokenization_options
from stepgraph.runtime.generation.collector import OutputCollector
from stepgraph.runtime.text.parsing.chats import check_parsers
from stepgraph.sampling_params import SamplingParams
from stepgraph.vllm_model_config import vllm_model_config

__all__ = ["LLMEngine"]


@dataclass
class _Unfinished:
    request_id: str
    collector: OutputCollector | None
    """None for an embedding, which has only a final output."""
    arrival_time: float | None


class LLMEngine(EngineControls):
    """An engine that runs only inside `step`. One thread at a time may use it.

    Make one with `from_engine_args`, or take an `LLM`'s `llm_engine`.
    """

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        # A request is known to the executor by a handle, and to the caller by its id.
        self._unfinished: dict[Any, _Unfinished] = {}
        self._handles: dict[str, Any] = {}
        self._output_queue: deque[Any] = deque()
        self._delta_queue: deque[Any] = deque()
        self._lora_ids: set[int] = set()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        """Load the model. `usage_context` is for vLLM's usage statistics, and has no effect."""
        return cls.from_vllm_config(engine_args.create_engine_config())

    @classmethod
    def from_vllm_config(cls, vllm_config: EngineConfig, usage_context: object = None) -> Self:
        """The same, from the result of `EngineArgs.create_engine_config`."""
        check_parsers(vllm_config)
        return cls(EngineClient(vllm_config))

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        prompt_text: str | None = None,
    ) -> str:
        """Check a request and queue it for the next step. Returns `request_id`.

        Args:
            request_id: One that no unfinished request has.
            prompt, params, lora_request, tokenization_kwargs, priority: As for `LLM.generate` or
                `LLM.encode`, but one of each.
            arrival_time: For the outputs' metrics; by default `time.time()`.
            trace_headers: Refused unless empty, since no traces are sent.
            prompt_text: The outputs' `prompt`, for a prompt of token ids.
        """
        if checks.text("request_id", request_id) in self._handles:
            raise ValueError(f"request_id {request_id!r} belongs to an unfinished request")
        if trace_headers:
            raise ValueError("trace_headers is not supported: no traces are sent")
        if arrival_time is not None:
            checks.number("arrival_time", arrival_time, 0)
        if prompt_text is not None:
            checks.text("prompt_text", prompt_text)
        config = self._client.config
        if config.replicas_share_experts and not config.starts_workers:
            raise ValueError("replicas that share experts under a launcher need LLM.generate")

        executor = self.executor
        options = tokenization_options(tokenization_kwargs)
        raw = RawRequest(prompt, params, priority, lora_request, **options)
        (handle,) = executor.prepare([raw], streamed=executor.info.generates)
        collector = None
        if isinstance(params, SamplingParams):
            collector = OutputCollector(
                request_id,
                handle.prompt or prompt_text,
                handle.prompt_token_ids,
                params.snapshot(),
                executor.tokenizer(),
                lora_request,
            )
        self._unfinished[handle] = _Unfinished(request_id, collector, arrival_time)
        self._handles[request_id] = handle
        executor.submit([handle], self._output_queue, self._delta_queue if collector else None)
        return request_id

    def step(self) -> list[Any]:
        """Run until a request has a new token or ends. Returns at most one output a request.

        Each is a `RequestOutput` shaped by its `output_kind`, or a `PoolingRequestOutput`.
        """
        executor = self.executor
        if not self._unfinished:
            return []
        executor.run_until(lambda: self._delta_queue or executor.has_output(self._output_queue))

        changed: dict[Any, Any] = {}  # by handle: its final output, or None
        while self._delta_queue:
            handle, delta = self._delta_queue.popleft()
            if (request := self._unfinished.get(handle)) and request.collector:
                request.collector.add(delta)
                changed[handle] = None
        while executor.has_output(self._output_queue):
            handle, output = executor.next_output(self._output_queue)
            if handle in self._unfinished:
                changed[handle] = output
        outputs = [self._output_of(handle, final) for handle, final in changed.items()]
        return [output for output in outputs if output is not None]

    def abort_request(self, request_ids: str | Collection[str]) -> None:
        """Drop one request or several, without another output. Unknown ids are skipped."""
        is_one = isinstance(request_ids, str)
        ids = [request_ids] if is_one else checks.listed("request_ids", request_ids)
        handles = [self._handles.pop(x) for x in ids if x in self._handles]
        for handle in handles:
            del self._unfinished[handle]
        self.executor.end_call(handles)

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Check an adapter and read it now. Its requests get these weights until its removal."""
        if not isinstance(lora_request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", lora_request)
        self.executor.collective_rpc("add_lora", lora_request)
        self._lora_ids.add(lora_request.lora_int_id)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Its running requests finish, and its memory is then reused."""
        if lora_id not in self._lora_ids:
            return False
        self._lora_ids.remove(lora_id)
        self.executor.collective_rpc("remove_lora", lora_id)
        return True

    def list_loras(self) -> set[int]:
        """The ids that `add_lora` has added."""
        return set(self._lora_ids)

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None with `skip_tokenizer_init`."""
        return self.get_tokenizer() if self.executor.tokenizer() else None

    @functools.cached_property
    def model_config(self) -> SimpleNamespace:
        """The fields of vLLM's `ModelConfig` that programs read."""
        return vllm_model_config(self._client.config, self.executor.info)

    @property
    def model_executor(self) -> "_Internals":
        """Programs delete it or shut it down to free the memory, so both close the engine."""
        return _Internals(self._client)

    @model_executor.deleter
    def model_executor(self) -> None:
        self.close()

    engine_core = model_executor

    def _output_of(self, handle: Any, final: Any) -> Any:
        """None if the request has nothing to show yet."""
        request = self._unfinished[handle]
        if final is not None:
            del self._unfinished[handle], self._handles[request.request_id]
        if collector := request.collector:
            if final is not None:
                collector.finish(final)
            output = collector.take() if collector.has_output else None
        else:
            output = final
            output.request_id = request.request_id
        if output and output.metrics and request.arrival_time is not None:
            output.metrics.arrival_time = request.arrival_time
        return output


class _Internals:
    """What programs reach for in vLLM's `model_executor` and `engine_core`."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    def shutdown(self) -> None:
        self._client.close()

    @property
    def driver_worker(self) -> Any:
        if self._client.config.starts_workers:
            raise AttributeError("driver_worker is in another process; use collective_rpc")
        return self._client.executor.collective_rpc(lambda worker: worker)[0]

    @driver_worker.deleter
    def driver_worker(self) -> None:
        self.shutdown()
