"""Turning a job's rows into the engine's requests."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from stepgraph.cli.columns import Columns
from stepgraph.cli.inputs.row import Row
from stepgraph.config import EngineConfig, checks
from stepgraph.lora.request import LoRARequest
from stepgraph.protocol.request_fields import (
    SAMPLING_FIELDS,
    ChatOnlyField,
    RequestFields,
    parse_request,
)
from stepgraph.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stepgraph.runtime.text.chat.renderer import ChatRenderer
    from stepgraph.runtime.text.parsing.chats import ChatPreparer, PreparedChat

Request = tuple[Any, SamplingParams, LoRARequest | None]
"""A prompt, its sampling params and its adapter."""


class RowRequest(NamedTuple):
    """A row, what its result repeats, and its request or why it has none."""

    row: Row
    label: dict[str, Any]
    request: Request | ValueError
    chat: "PreparedChat | None" = None

    def describe_refusal(self, error: ValueError) -> str:
        """The engine's error for its request, in the row's own terms."""
        return self.chat.describe_refusal(error) if self.chat else str(error)


class Chats(Protocol):
    """An `LLM` or a `RequestChecker`. Only a chat asks for the renderer: it needs a tokenizer."""

    @property
    def chat_renderer(self) -> "ChatRenderer": ...


@dataclass(frozen=True)
class JobOptions:
    """What the command's options say about every row."""

    columns: Columns
    sampling: dict[str, Any]
    seed: int
    model_class: str | None = None
    limits_chats: bool = False
    """Whether a chat without a stated limit ends at 16 tokens: in a job that began that way."""


class RowRequests:
    """A row's fields go before the command's options, and those before the model's defaults."""

    def __init__(
        self,
        options: JobOptions,
        model_defaults: Mapping[str, Any],
        chats: Chats,
        config: EngineConfig,
    ) -> None:
        from stepgraph.runtime.generation.default_params import chat_defaults

        self._options = options
        self._chats = chats
        self._config = config
        self._sampling = _default_fields(model_defaults) | options.sampling
        for_chats = model_defaults if options.limits_chats else chat_defaults(model_defaults)
        self._chat_sampling = _default_fields(for_chats) | options.sampling
        # Check the options together with the model's defaults.
        sampling_params(self._chat_sampling if options.columns.chat else self._sampling)

    def read(self, rows: Sequence[Row]) -> list[RowRequest]:
        """Their chats are tokenized in one call, which the tokenizer spreads over threads."""
        read = [self._read(row) for row in rows]
        chats = [each.chat.prompt for each in read if each.chat]
        if chats:
            self._chats.chat_renderer.tokenize(chats)
        return read

    def _read(self, row: Row) -> RowRequest:
        label: dict[str, Any] = {}
        columns = self._options.columns
        try:
            cells = row.fields()
            label, rest = columns.split(cells)
            fields = parse_request(columns.fields(cells, rest, row.has_text_cells))
            if fields.messages is not None:
                label["messages"] = fields.messages
            params = self._params(fields, row.index)
            if fields.messages is None:
                return RowRequest(row, label, (fields.prompt, params, fields.lora_request))
            chat = self._chat(fields, params)
            return RowRequest(row, label, (chat.prompt, chat.params, fields.lora_request), chat)
        except ChatOnlyField as error:
            return RowRequest(row, label, ValueError(f"{error} or --chat"))
        except ValueError as error:
            return RowRequest(row, label, error)
        except RecursionError:
            return RowRequest(row, {}, ValueError("it is nested too deeply"))

    def _params(self, fields: RequestFields, index: int) -> SamplingParams:
        defaults = self._sampling if fields.messages is None else self._chat_sampling
        params = SamplingParams(**defaults | fields.sampling)
        if params.seed is None:  # by index, so that resuming does not change what is sampled
            digest = hashlib.sha256(f"{self._options.seed} {index}".encode()).digest()
            params.seed = int.from_bytes(digest[:7])
        return params

    def _chat(self, fields: RequestFields, params: SamplingParams) -> "PreparedChat":
        options = dict(fields.template_options)
        content_format = options.pop("chat_template_content_format", "auto")
        chat = self._preparer.prepare(
            fields.messages,
            options,
            params,
            content_format=content_format,
            tool_choice=fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            include_reasoning=fields.include_reasoning,
        )
        chat.prompt.update(fields.prompt)
        return chat

    @functools.cached_property
    def _preparer(self) -> "ChatPreparer":
        from stepgraph.runtime.text.parsing.chats import ChatPreparer

        renderer = self._chats.chat_renderer
        return ChatPreparer(renderer, renderer.tokenizer, self._config)


def _default_fields(model_defaults: Mapping[str, Any]) -> dict[str, Any]:
    from stepgraph.models.loading.generation_config import default_sampling_params

    params = default_sampling_params(model_defaults)
    return {name: getattr(params, name) for name in SAMPLING_FIELDS}


def sampling_params(options: Mapping[str, Any]) -> SamplingParams:
    """From the command's options, whose names are not checked yet."""
    if unknown := options.keys() - set(SAMPLING_FIELDS):
        name = unknown.pop()
        raise ValueError(f"{name!r} is not a field; {checks.nearest(name, SAMPLING_FIELDS)}")
    return SamplingParams(**options)
