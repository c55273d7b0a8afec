"""What completions and chat completions share: their params, their usage and their replies."""

import abc
import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar

from starlette.responses import Response

from stepgraph.config import checks
from stepgraph.models.loading.generation_config import default_sampling_params
from stepgraph.outputs import CompletionOutput, Logprobs, RequestOutput
from stepgraph.protocol.logprobs import describe_logprobs
from stepgraph.runtime.async_engine.stream import OutputStream
from stepgraph.sampling_params import RequestOutputKind, SamplingParams
from stepgraph.server.admission import response_id
from stepgraph.server.errors import ApiError
from stepgraph.server.fields import Body, flag
from stepgraph.server.responses import EventStream, encode_events, json_response
from stepgraph.server.settings import MAX_BAD_WORDS, MAX_N, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS

_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats", "include_obfuscation")
_MAX_LOGPROBS_IN_THE_LOOP = 128
"""Decoding so many takes about a millisecond."""


class SamplingDefaults:
    """A request's fields go before the checkpoint's generation_config.json."""

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self._defaults = vars(default_sampling_params(defaults))
        del self._defaults["output_kind"]

    def params(self, given: dict[str, Any], body: Body) -> SamplingParams:
        checks.integer("n", given.get("n", 1), 1, MAX_N)
        _check_strings("stop", given.get("stop", []), MAX_STOP_STRINGS)
        _check_strings("bad_words", given.get("bad_words", []), MAX_BAD_WORDS)
        kind = RequestOutputKind.DELTA if flag(body, "stream") else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**self._defaults | given, output_kind=kind)


class Reply(abc.ABC):
    """The answer to one request. Owns its token counts. A subclass shapes the choices."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_object_name: ClassVar[str]

    def __init__(self, body: Body, model: str, params: SamplingParams, tokens_as_ids: bool) -> None:
        """`tokens_as_ids` is the server's default for `return_tokens_as_token_ids`."""
        self._params = params
        self._returns_token_ids = flag(body, "return_token_ids")
        self._tokens_as_ids = flag(body, "return_tokens_as_token_ids", tokens_as_ids)
        self._stream_options = _stream_options(body)
        self._limit_field = next(
            (name for name in ("max_completion_tokens", "max_tokens") if name in body), None
        )
        self._is_streamed = flag(body, "stream")
        self._header = {
            "id": response_id(self.id_prefix, body),
            "object": self.chunk_object_name if self._is_streamed else self.object_name,
            "created": int(time.time()),
            "model": model,
        }
        self._num_prompt_tokens = 0
        self._num_output_tokens = 0
        self._num_cached_tokens = 0

    async def respond(self, stream: OutputStream, max_model_len: int) -> Response:
        lengths = await stream.prompt_lengths()
        self._check_room(max(lengths), max_model_len)
        self._num_prompt_tokens = sum(lengths)
        if self._is_streamed:
            return EventStream(self._events(stream))
        by_position = {position: self._counted(output) async for position, output in stream}
        outputs = [by_position[position] for position in range(len(lengths))]
        if self._has_logprobs:  # decoding them all can take seconds
            return await asyncio.to_thread(self._whole_response, outputs)
        return self._whole_response(outputs)

    @abc.abstractmethod
    def _whole(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        """The choices, and the other fields that only this kind of reply has."""

    @abc.abstractmethod
    def _chunks(self, position: int, output: RequestOutput) -> list[dict[str, Any]]:
        """The same for each event that a prompt's new tokens make."""

    def _ending(self, completion: CompletionOutput) -> dict[str, Any]:
        """The fields that choices of both kinds have."""
        fields = {"finish_reason": completion.finish_reason, "stop_reason": completion.stop_reason}
        return fields | {"token_ids": completion.token_ids} if self._returns_token_ids else fields

    def _records(self, logprobs: Logprobs) -> list[Any]:
        positions = describe_logprobs(logprobs)
        if self._tokens_as_ids:
            for entries in filter(None, positions):
                for entry in entries:
                    entry["decoded_token"] = None
        return positions

    @property
    def _has_logprobs(self) -> bool:
        params = self._params
        return (params.logprobs, params.prompt_logprobs, params.logprob_token_ids) != (None,) * 3

    def _whole_response(self, outputs: list[RequestOutput]) -> Response:
        return json_response(self._header | self._whole(outputs) | {"usage": self._usage()})

    async def _events(self, stream: OutputStream) -> AsyncIterator[bytes]:
        async for position, output in stream:
            self._counted(output)
            if self._has_logprobs and _takes_long_to_decode(output):
                yield await asyncio.to_thread(self._encoded, position, output)
            else:
                yield self._encoded(position, output)
        if self._stream_options.get("include_usage"):
            yield encode_events([self._header | {"choices": [], "usage": self._usage()}])

    def _encoded(self, position: int, output: RequestOutput) -> bytes:
        options = self._stream_options
        has_usage = options.get("include_usage") and options.get("continuous_usage_stats")
        usage = {"usage": self._usage()} if has_usage else {}
        return encode_events(self._header | x | usage for x in self._chunks(position, output))

    def _counted(self, output: RequestOutput) -> RequestOutput:
        for completion in output.outputs:
            if completion.finish_reason == "error":
                raise ApiError(400, f"the request cannot go on: {completion.stop_reason}")
            self._num_output_tokens += len(completion.token_ids)
        if output.finished:
            self._num_cached_tokens += output.num_cached_tokens
        return output

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }

    def _check_room(self, prompt_length: int, max_model_len: int) -> None:
        """The engine would stop at the context's end. Clients expect this error, in these words."""
        max_tokens = self._params.max_tokens
        if self._limit_field and max_tokens and prompt_length + max_tokens > max_model_len:
            message = (
                f"This model's maximum context length is {max_model_len} tokens, and the request "
                f"needs {prompt_length + max_tokens}: {prompt_length} of prompt and "
                f"{self._limit_field}={max_tokens}"
            )
            raise ApiError(400, message, self._limit_field)


def _takes_long_to_decode(output: RequestOutput) -> bool:
    """As do a prompt's logprobs, and those that have gathered for a slow reader."""
    parts = [output.prompt_logprobs, *(completion.logprobs for completion in output.outputs)]
    return sum(x.entries[..., 0].size for x in parts if x is not None) > _MAX_LOGPROBS_IN_THE_LOOP


def _check_strings(name: str, given: Any, max_count: int) -> None:
    """Every step searches for them, so one request's could slow all others."""
    for string in checks.listed(name, [given] if isinstance(given, str) else given, max_count):
        if len(checks.text(f"an entry of {name}", string)) > MAX_STOP_CHARACTERS:
            checks.refuse(f"an entry of {name}", f"at most {MAX_STOP_CHARACTERS} long", string)


def _stream_options(body: Body) -> dict[str, bool]:
    given = checks.mapping("stream_options", body.get("stream_options", {}))
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        checks.choice("a key of stream_options", name, _STREAM_OPTIONS)
        checks.flag(f"stream_options.{name}", value)
    if options and not flag(body, "stream"):
        raise ValueError("stream_options needs stream to be true")
    return options
