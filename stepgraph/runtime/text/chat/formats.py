"""The forms in which chat templates expect messages."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from stepgraph.runtime.text.chat.messages import Message, ToolCall, joined_text


class MessageFormat(NamedTuple):
    """How messages are written for a template."""

    content: str
    """Which contents are lists of parts: "none", "user", "all" or "all but tool"."""
    arguments_as_text: bool
    null_content: bool
    """Whether an assistant's turn without text has None as its content."""


def candidate_formats(messages: list[Message], content_format: str) -> Iterator[MessageFormat]:
    """vLLM's format first, and then those that some published templates need."""
    contents = {
        "string": ["none"],
        "openai": ["all but tool", "all"],
        "prefer string": ["none", "all but tool", "user", "all"],
        "prefer openai": ["all but tool", "user", "none", "all"],
    }[content_format]
    call_options = [False, True] if any(message.tool_calls for message in messages) else [False]
    combinations = itertools.product(contents, call_options, call_options)
    for content, arguments_as_text, null_content in combinations:
        yield MessageFormat(content, arguments_as_text, null_content)


def write_messages(
    messages: list[Message], form: MessageFormat, image_token: str | None
) -> list[dict[str, Any]]:
    written = []
    for message in messages:
        content: Any = message.parts
        if not _takes_parts(message, form):
            content = joined_text(message)
            if message.images and image_token:
                # As in vLLM, an image whose placeholder the text lacks goes before the text.
                missing = len(message.images) - content.count(image_token)
                lines = [image_token] * missing
                if content:
                    lines.append(content)
                content = "\n".join(lines)
        entry = {"role": message.role, "content": content, **message.fields}
        if message.tool_calls:
            entry["tool_calls"] = [_write_call(call, form) for call in message.tool_calls]
        if form.null_content and message.role == "assistant":
            entry["content"] = content if message.images or joined_text(message) else None
        written.append(entry)
    return written


def _takes_parts(message: Message, form: MessageFormat) -> bool:
    if form.content == "all but tool":
        return message.role != "tool" or bool(message.images)
    if form.content == "user":
        return message.role == "user"
    return form.content == "all"


def _write_call(tool_call: ToolCall, form: MessageFormat) -> dict[str, Any]:
    if form.arguments_as_text:
        return tool_call.with_function(arguments=tool_call.arguments_as_text()).call
    return tool_call.call
