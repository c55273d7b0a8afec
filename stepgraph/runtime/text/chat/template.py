"""Rendering with one chat template, so that it drops nothing that the caller gave."""

import contextlib
import difflib
import functools
import logging
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from stepgraph.runtime.text.chat.formats import MessageFormat, candidate_formats, write_messages
from stepgraph.runtime.text.chat.messages import (
    Message,
    ToolCall,
    content_keys,
    developer_as_system,
    text_part,
)
from stepgraph.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger("stepgraph")

_MARKER = "73556080{:04d}9{:04d}1"
"""Digits, which no filter for case, spaces or escaping changes."""
_DUMP_MARKER = "7355608173556081"
"""Shows that a template prints a value whole."""
_MAX_SHAPES = 4096
_ADVICE = "remove that, or pass a chat_template that renders it"


class TemplateFailure(ValueError):
    """The template raised an error."""


class ChatTemplate:
    """A Jinja template with its options. Owns the format found for each shape of conversation.

    What a template reads cannot be told from its source, so a conversation of a new shape (its
    roles, parts and tool calls) is first rendered with a marker in place of each text. The first
    format that shows all markers serves every conversation of that shape.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        options: dict[str, Any],
        content_format: str,
        image_token: str | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._options = options
        self._given_format = content_format
        self._image_token = image_token
        self._words = set(re.findall(r"\w+", source))
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._formats: dict[Hashable, MessageFormat] = {}
        self._check_options()

    def render(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, list[Any]]:
        """The prompt's text and its images."""
        if not self._knows_developer and any(each.role == "developer" for each in messages):
            messages = developer_as_system(messages)
        shape = (bool(tools), *map(_shape, messages))
        form = self._formats.get(shape)
        if form is None:
            form = self._find_format(messages, tools)
            if len(self._formats) >= _MAX_SHAPES:
                self._formats.clear()
            self._formats[shape] = form
        images = [image for message in messages for image in message.images]
        count = 0 if form.arguments_as_text else _count_non_objects(messages)
        if count:
            return self._render_non_objects(messages, count, form, tools), images
        return self._apply(messages, form, tools), images

    def _render_non_objects(
        self, messages: list[Message], count: int, form: MessageFormat, tools: list[Any] | None
    ) -> str:
        """Render a conversation in which `count` calls have arguments that are no JSON object.

        They go to the template parsed, or else as text. If it prints neither, they become `{}`,
        as in vLLM.
        """

        def text_with(arguments: Callable[[ToolCall], Any]) -> str:
            return self._apply(_replace_non_objects(messages, arguments), form, tools)

        def marker_of_same_type(call: ToolCall) -> Any:
            return _DUMP_MARKER if isinstance(call.arguments, str) else [_DUMP_MARKER]

        with contextlib.suppress(TemplateFailure):
            if text_with(marker_of_same_type).count(_DUMP_MARKER) >= count:
                return text_with(lambda call: call.arguments)
        with contextlib.suppress(TemplateFailure):
            if _DUMP_MARKER in text_with(lambda call: _DUMP_MARKER):
                return text_with(ToolCall.arguments_as_text)
        logger.warning(
            "the chat template cannot print a tool call's arguments that are no JSON object, "
            "so they become {}"
        )
        return self._apply(messages, form, tools)

    def _check_options(self) -> None:
        """Refuse unread documents and likely typos. Other unread options may suit other models."""
        if self._options.get("documents") and "documents" not in self._words:
            raise ValueError("the chat template does not read documents; put them in a message")
        unread = self._options.keys() - self._words
        for name in unread - {"add_generation_prompt", "continue_final_message"}:
            if near := difflib.get_close_matches(name, self._words, n=1, cutoff=0.9):
                raise ValueError(f"the chat template does not read {name!r}, but has {near[0]!r}")

    @functools.cached_property
    def _content_format(self) -> str:
        if self._given_format != "auto":
            return self._given_format
        probe = _with_markers([Message("user", [text_part("one"), text_part("two")])])
        form = MessageFormat(content="all", arguments_as_text=False, null_content=False)
        written = write_messages(probe, form, image_token=None)
        options = self._options | {"continue_final_message": False}
        try:
            text = self._tokenizer.apply_chat_template(
                written, chat_template=self._source, **options
            )
        except Exception:  # a template can raise anything
            return "prefer string"
        shows_parts = all(part["text"] in text for part in probe[0].parts)
        return "prefer openai" if shows_parts and _DUMP_MARKER not in text else "prefer string"

    def _find_format(self, messages: list[Message], tools: list[Any] | None) -> MessageFormat:
        try:
            return self._first_complete_format(_with_markers(messages), tools)
        except TemplateFailure:
            # The template may look into the texts, and reject the markers.
            return self._first_complete_format(messages, tools)

    def _first_complete_format(
        self, messages: list[Message], tools: list[Any] | None
    ) -> MessageFormat:
        """The first format that drops nothing. Otherwise, report the one that drops the least."""
        failures = []
        dropped_by_format = []
        for form in candidate_formats(messages, self._content_format):
            try:
                dropped = list(self._dropped_content(messages, form, tools))
            except TemplateFailure as failure:
                failures.append(failure)
                continue
            if not dropped:
                return form
            dropped_by_format.append(dropped)
        if not dropped_by_format:
            raise failures[0]
        first_dropped = min(dropped_by_format, key=len)[0]
        raise ValueError(f"the chat template would drop {first_dropped}; {_ADVICE}")

    def _dropped_content(
        self, messages: list[Message], form: MessageFormat, tools: list[Any] | None
    ) -> Iterator[str]:
        """Names what is missing from the text that `messages` give."""
        text = self._apply(messages, form, tools)

        def has_no_effect(index: int, **changes: Any) -> bool:
            changed = messages.copy()
            changed[index] = messages[index]._replace(**changes)
            return self._renders_as(text, changed, form, tools)

        for index, message in enumerate(messages):
            name = f"a message with the role {message.role!r}"
            # Formats such as Llama 3's have no place for text beside tool calls.
            if not message.tool_calls:
                for part in message.parts:
                    if part["type"] == "text" and part["text"].strip() not in text:
                        yield f"the text of {name}"
            calls = message.tool_calls
            for number, tool_call in enumerate(calls):
                function = tool_call.call["function"].get("name")
                if isinstance(function, str) and function in text:
                    continue
                other_calls = [*calls[:number], *calls[number + 1 :]]
                if has_no_effect(index, tool_calls=other_calls):
                    yield f"a tool call of {name}"
            for key in content_keys(message):
                rest = {other: value for other, value in message.fields.items() if other != key}
                if key not in self._words and has_no_effect(index, fields=rest):
                    yield f"the key {key!r} of {name}"

        if _DUMP_MARKER in text or _prints_parts(text, messages):
            yield "the meaning of content parts, which it prints as Python objects"
        images = sum(len(message.images) for message in messages)
        if images and self._image_token and text.count(self._image_token) < images:
            yield "an image"
        if tools and self._renders_as(text, messages, form, None):
            yield "the argument tools"

    def _renders_as(
        self, text: str, messages: list[Message], form: MessageFormat, tools: list[Any] | None
    ) -> bool:
        try:
            return self._apply(messages, form, tools) == text
        except TemplateFailure:
            return False

    def _apply(self, messages: list[Message], form: MessageFormat, tools: list[Any] | None) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                write_messages(messages, form, self._image_token),
                chat_template=self._source,
                tools=tools,
                **self._options,
            )
        except Exception as error:  # a template can raise anything
            raise TemplateFailure(f"the chat template failed: {error}") from error


def _shape(message: Message) -> Hashable:
    """A message's structure without its texts, as part of the key of the format cache."""
    parts = tuple([(part["type"], _is_blank(part)) for part in message.parts])
    if not message.tool_calls and not message.fields:
        return message.role, parts
    return message.role, parts, len(message.tool_calls), *content_keys(message)


def _is_blank(part: dict[str, Any]) -> bool:
    return not part.get("text") or part["text"].isspace()


def _prints_parts(text: str, messages: list[Message]) -> bool:
    return any(
        repr(part) in text for message in messages for part in message.parts if "unread" not in part
    )


def _count_non_objects(messages: list[Message]) -> int:
    calls = (call for message in messages for call in message.tool_calls)
    return sum(not isinstance(call.arguments, dict) for call in calls)


def _replace_non_objects(
    messages: list[Message], arguments: Callable[[ToolCall], Any]
) -> list[Message]:
    def replaced(call: ToolCall) -> ToolCall:
        if isinstance(call.arguments, dict):
            return call
        return call.with_function(arguments=arguments(call))

    return [each._replace(tool_calls=list(map(replaced, each.tool_calls))) for each in messages]


def _with_markers(messages: list[Message]) -> list[Message]:
    """Each text and function name becomes a marker of its own.

    Each part gains a key that no template reads, which shows if the part is printed whole.
    """
    marked = []
    for index, message in enumerate(messages):
        parts = []
        for number, part in enumerate(message.parts or [text_part("")]):
            text = {} if _is_blank(part) else {"text": _MARKER.format(index, number)}
            parts.append(part | text | {"unread": _DUMP_MARKER})
        calls = [
            tool_call.with_function(name=_MARKER.format(index, number))
            for number, tool_call in enumerate(message.tool_calls, len(parts))
        ]
        marked.append(message._replace(parts=parts, tool_calls=calls))
    return marked
