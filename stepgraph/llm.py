"""`LLM`, the class through which a program runs a model."""

import contextlib
import functools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch

from stepgraph.beam_search import BeamSearchOutput, run_beam_search
from stepgraph.config import (
    CompilationConfig,
    EngineConfig,
    EPLBConfig,
    KVTransferConfig,
    ReasoningConfig,
    SpeculativeConfig,
    checks,
)
from stepgraph.config.engine import describe_arguments
from stepgraph.config.fields import declarations, extend_docstring
from stepgraph.engine_args import EngineArgs
from stepgraph.engine_controls import EngineControls
from stepgraph.inputs import PromptType
from stepgraph.llm_engine import LLMEngine
from stepgraph.logits_processors import LogitsProcessor
from stepgraph.lora.request import LoRARequest
from stepgraph.models.loading.generation_config import default_sampling_params
from stepgraph.outputs import RequestOutput
from stepgraph.pooling_methods import PoolingMethods
from stepgraph.runtime.client import EngineClient, UseTqdm
from stepgraph.runtime.engine.raw_request import RawRequest, raw_requests, unpack_job
from stepgraph.runtime.engine.tokenization import tokenization_options
from stepgraph.runtime.generation.default_params import chat_defaults, params_or_default
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.parsing.chats import ChatPreparer, PreparedChat, check_parsers
from stepgraph.runtime.text.stream import TextStream
from stepgraph.runtime.text.tokenizer import Tokenizer, require_tokenizer
from stepgraph.sampling_params import BeamSearchParams, SamplingParams, refuse_sampling_arguments
from stepgraph.transcription import batch as transcription
from stepgraph.transcription.outputs import Transcription

__all__ = ["LLM"]

_Params = SamplingParams | Sequence[SamplingParams] | None
_LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
_Job = (
    tuple[PromptType, SamplingParams | None]
    | tuple[PromptType, SamplingParams | None, LoRARequest | None]
)


class LLM(PoolingMethods, EngineControls):
    """A model, loaded and ready to generate or to pool. It owns an engine, which threads may share.

    For each argument, None means the default. docs/reference.md gives the details.
    """

    # The fields of EngineConfig hold the defaults, checks and descriptions. This signature repeats
    # their names for editors, with the types that a caller may pass.
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        # Model and tokenizer
        tokenizer: str | os.PathLike[str] | None = None,
        tokenizer_mode: str | None = None,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        trust_remote_code: bool | None = None,
        skip_tokenizer_init: bool | None = None,
        dtype: str | torch.dtype | None = None,
        quantization: str | None = None,
        quantize_activations: bool | None = None,
        model_impl: str | None = None,
        load_format: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        hf_token: str | bool | None = None,
        # Chat
        chat_template: str | os.PathLike[str] | None = None,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
        # Scheduler
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        enable_chunked_prefill: bool | None = None,
        disable_log_stats: bool | None = None,
        # KV cache and memory
        kv_cache_dtype: str | None = None,
        block_size: int | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | None = None,
        num_gpu_blocks_override: int | None = None,
        enable_prefix_caching: bool | None = None,
        enable_sleep_mode: bool | None = None,
        # Compilation and kernels
        enforce_eager: bool | None = None,
        compilation_config: CompilationConfig | Mapping[str, Any] | int | None = None,
        platform: str | None = None,
        attention_backend: str | None = None,
        disable_cascade_attn: bool | None = None,
        batch_invariant: bool | None = None,
        # Sampling
        generation_config: str | os.PathLike[str] | None = None,
        override_generation_config: Mapping[str, Any] | None = None,
        seed: int | None = None,
        max_logprobs: int | None = None,
        logprobs_mode: str | None = None,
        logits_processors: Sequence[type[LogitsProcessor] | str] | None = None,
        reasoning_config: ReasoningConfig | Mapping[str, Any] | None = None,
        # Pooling
        runner: str | None = None,
        pooler_config: Mapping[str, Any] | None = None,
        # Multimodal inputs
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        language_model_only: bool | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        image_cache_bytes: int | None = None,
        enable_prompt_embeds: bool | None = None,
        # Speculative decoding
        speculative_config: SpeculativeConfig | Mapping[str, Any] | None = None,
        # LoRA
        enable_lora: bool | None = None,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
        # KV transfer
        kv_transfer_config: KVTransferConfig | Mapping[str, Any] | None = None,
        # Parallelism
        tensor_parallel_size: int | None = None,
        pipeline_parallel_size: int | None = None,
        data_parallel_size: int | None = None,
        enable_expert_parallel: bool | None = None,
        all2all_backend: str | None = None,
        enable_dbo: bool | None = None,
        dbo_decode_token_threshold: int | None = None,
        dbo_prefill_token_threshold: int | None = None,
        enable_eplb: bool | None = None,
        eplb_config: EPLBConfig | Mapping[str, Any] | None = None,
        enable_elastic_ep: bool | None = None,
        distributed_executor_backend: str | None = None,
        distributed_timeout_seconds: float | None = None,
        devices: Sequence[int] | None = None,
        worker_extension_cls: str | None = None,
        **unknown: Any,  # vLLM's other arguments: see config/vllm_arguments.py
    ) -> None:
        given = locals().copy()
        arguments = {field.name: given[field.name] for field in declarations(EngineConfig)}
        refuse_sampling_arguments(unknown, arguments)
        self._config = EngineConfig.from_arguments(arguments | unknown)
        check_parsers(self._config)
        self._client = EngineClient(self._config)
        self._llm_engine = LLMEngine(self._client)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """An `LLM` whose arguments are the fields of `engine_args`."""
        return cls(**vars(engine_args.create_engine_config()))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: _Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: _LoRARequests = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. Returns the outputs in the prompts' order.

        Args:
            prompts: One prompt or a list. Each is text, ids, or a dict from `stepgraph.inputs`.
            sampling_params: One for all prompts, or one for each; by default the checkpoint's.
            use_tqdm: Whether to show a progress bar, or a function that makes one as tqdm does.
            lora_request: One adapter for all prompts, or an adapter or None for each.
            priority: A number for each prompt. Lower numbers start first.
            tokenization_kwargs: "add_special_tokens"; or "truncate_prompt_tokens", which keeps so
                many tokens of a prompt's end. docs/reference.md has the others.
            mm_processor_kwargs: Settings of the image processor, beneath a prompt's own.
        """
        tokenization = tokenization_options(tokenization_kwargs)
        options = tokenization | {"mm_processor_kwargs": mm_processor_kwargs}
        requests = self._prepare(prompts, sampling_params, priority, lora_request, **options)
        return self._client.run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: _Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: _LoRARequests = None,
        chat_template: str | None = None,
        chat_template_content_format: str | None = "auto",
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them.

        Args:
            messages: A list of dicts with "role" and "content", or a list of such lists.
            sampling_params: As for `generate`, but by default an answer runs to its natural end.
            use_tqdm, lora_request, priority, tokenization_kwargs: As for `generate`.
            mm_processor_kwargs: Settings of the image processor, for these conversations.
            chat_template: The text of a Jinja template, in place of the checkpoint's.
            chat_template_content_format: How the template gets a message's content: as a
                "string", or as "openai" parts. "auto" goes by what the template reads.
            add_generation_prompt: End the prompt with the start of the assistant's turn.
            continue_final_message: Leave the last message open, for the model to continue.
            tools: The JSON schemas of the functions that the template offers to the model.
            tool_choice: "auto" by default, "none", "required", or OpenAI's object that names a
                function. The calls are in each completion's `message`.
            parallel_tool_calls: Whether a message may have several calls.
            chat_template_kwargs: More variables for the template, such as `enable_thinking`.
        """
        chats = self._prepare_chats(
            messages,
            sampling_params,
            chat_template_content_format,
            chat_template_kwargs,
            tool_choice,
            parallel_tool_calls,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
        )
        prompts = [chat.prompt for chat in chats]
        params = [chat.params for chat in chats]
        tokenization = {"add_special_tokens": False} | tokenization_options(tokenization_kwargs)
        options = tokenization | {"mm_processor_kwargs": mm_processor_kwargs}
        try:
            requests = self._prepare(prompts, params, priority, lora_request, **options)
        except ValueError as error:
            if chats[0].forces_call:  # then all do
                raise ValueError(chats[0].describe_refusal(error)) from None
            raise
        outputs = self._client.run(requests, use_tqdm)
        for chat, output in zip(chats, outputs, strict=True):
            chat.set_messages(output)
        return outputs

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> TextStream:
        """Yield one completion's text as it comes. Dropping the iterator aborts the request.

        Once exhausted, it has `finish_reason`, `num_prompt_tokens` and `num_output_tokens`.

        Args:
            prompt, sampling_params, lora_request: As for `generate`, but one of each.
        """
        raw = RawRequest(prompt, self._params_or_default(sampling_params), lora=lora_request)
        return TextStream(self._client.stream(raw))

    def stream_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str | None = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> TextStream:
        """`stream`, for the answer to one conversation.

        Args:
            messages, sampling_params, lora_request: As for `chat`, but one of each.
            chat_template, chat_template_content_format, add_generation_prompt,
            continue_final_message, tools, chat_template_kwargs, mm_processor_kwargs: As for `chat`.
        """
        chats = self._prepare_chats(
            messages,
            sampling_params,
            chat_template_content_format,
            chat_template_kwargs,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
        )
        if len(chats) != 1:
            raise ValueError(f"stream_chat takes one conversation, not {len(chats)}; use chat")
        (chat,) = chats
        raw = RawRequest(chat.prompt, chat.params, lora=lora_request, add_special_tokens=False)
        raw = raw._replace(mm_processor_kwargs=mm_processor_kwargs)
        return TextStream(self._client.stream(raw))

    def generate_unordered(
        self,
        jobs: Iterable[_Job],
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[tuple[int, RequestOutput | ValueError]]:
        """Yield (a prompt's position, its output) as each finishes.

        A prompt that is refused yields its `ValueError` in place of an output. The others go on.

        Args:
            jobs: Each is (prompt, sampling_params) or (prompt, sampling_params, lora_request).
                They are read only as they are needed.
            lora_request: The adapter for the jobs that name none.
        """

        def prepare(job: _Job) -> Any:
            prompt, params, lora = unpack_job(job, lora_request)
            raw = RawRequest(prompt, self._params_or_default(params), lora=lora)
            return self._client.prepare_job(raw)

        return self._client.run_unordered(jobs, prepare)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: _LoRARequests = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Find each prompt's most likely completions. Returns the outputs in the prompts' order.

        Args:
            prompts, lora_request, use_tqdm: As for `generate`, but only text or token ids.
            params: One for all prompts.
            concurrency_limit: The most prompts to search at once; by default all.
        """
        return run_beam_search(
            self._client, prompts, params, lora_request, use_tqdm, concurrency_limit
        )

    def transcribe(
        self,
        files: Any,
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        timestamps: bool | None = None,
        punctuation: bool = True,
        temperature: float | Sequence[float] | None = None,
        use_tqdm: UseTqdm = True,
    ) -> list[Transcription]:
        """Transcribe recordings of any length. Returns the results in the files' order.

        A file that cannot be read gets a result with an `error`. The others go on.

        Args:
            files: One or several. Each is a path, bytes, (samples, rate), or samples at 16 kHz.
            language: A code or an English name. By default each file's is detected.
            task: "transcribe", or "translate" for a translation into English.
            prompt: Text that the model reads before each clip, such as names to spell.
            timestamps: By default, if the model has them. Without them a clip is one segment.
            punctuation: False leaves it out, if the model can.
            temperature: With several, a doubtful clip is decoded again at the next. By default
                0, 0.2 and so on to 1.
            use_tqdm: As for `generate`.
        """
        return transcription.transcribe(
            self._client,
            files,
            use_tqdm,
            language=language,
            task=task,
            prompt=prompt,
            timestamps=timestamps,
            punctuation=punctuation,
            temperature=temperature,
        )

    def transcribe_unordered(
        self, files: Any, **options: Any
    ) -> Generator[tuple[int, Transcription], None, None]:
        """Yield (a file's position, its result) as each finishes.

        Args:
            files, options: As for `transcribe`. Files are taken only as they are needed.
        """
        return transcription.transcribe_unordered(self._client, files, **options)

    def get_default_sampling_params(self) -> SamplingParams:
        """The sampling params of a `generate` that passes none: the checkpoint's defaults."""
        return default_sampling_params(self.executor.info.default_sampling)

    @property
    def llm_engine(self) -> LLMEngine:
        """The same engine, to step through by hand. Deleting it closes the engine."""
        return self._llm_engine

    @llm_engine.deleter
    def llm_engine(self) -> None:
        self.close()

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Trace what happens in a `with` block into the file `path`, for ui.perfetto.dev."""
        Path(path).write_bytes(b"")  # a bad path should fail before the work, not after it
        self.executor.collective_rpc("start_profile")
        try:
            yield
        finally:
            if not self._client.is_closed:
                self.executor.collective_rpc("end_profile", os.path.abspath(path))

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
    def _tokenizer(self) -> Tokenizer:
        return require_tokenizer(self.executor.tokenizer())

    def _params_or_default(self, params: _Params) -> _Params:
        info = self.executor.info
        return params_or_default(params, info.default_sampling, info.generates)

    def _chat_params_or_default(self, params: _Params) -> _Params:
        info = self.executor.info
        return params_or_default(params, chat_defaults(info.default_sampling), info.generates)

    def _prepare_chats(
        self,
        messages: Any,
        params: _Params,
        content_format: str | None,
        template_kwargs: Any,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        **options: Any,
    ) -> list[PreparedChat]:
        options |= checks.mapping("chat_template_kwargs", template_kwargs or {})
        return self._chat_preparer.prepare_all(
            messages,
            options,
            self._chat_params_or_default(params),
            content_format=content_format or "auto",
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )

    @functools.cached_property
    def chat_renderer(self) -> ChatRenderer:
        """For the project's own front ends: it may change."""
        return ChatRenderer.of_engine(self._tokenizer, self.executor.info, self._config)

    @functools.cached_property
    def _chat_preparer(self) -> ChatPreparer:
        return ChatPreparer(self.chat_renderer, self._tokenizer, self._config)

    def _prepare(
        self,
        prompts: Any,
        params: _Params,
        priority: Sequence[int] | None = None,
        lora_request: object = None,
        **options: Any,
    ) -> list[Any]:
        raw = raw_requests(
            prompts,
            self._params_or_default(params),
            params_name="sampling_params",
            priority=priority,
            lora=lora_request,
            **options,
        )
        return self.executor.prepare(raw)


extend_docstring(LLM, describe_arguments())
