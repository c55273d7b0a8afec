"""Reading chat messages in the forms that OpenAI's clients, vLLM and transformers write."""

import json
import re
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

from stepgraph.config import checks

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
"""For each type of text part, the key that holds its text."""
_IMAGE_TYPES = ("image_url", "image_pil", "image", "input_image")
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url", "path")
_PART_KEYS = frozenset({"type", *_TEXT_KEYS.values(), *_IMAGE_KEYS})
_MESSAGE_KEYS = ("role", "content", "tool_calls")
_PLAIN_KEYS = {"role", "content"}
_CONTENT_KEY = re.compile(
    "(audio|attachment|content|document|file|function|function_call|image|image_url|part|refusal"
    "|text|tool|tool_call|tool_response|tool_result|video)s?"
)
"""Keys under which clients and data sets put input for the model. Any other is metadata."""


class ToolCall(NamedTuple):
    """A call in an earlier turn."""

    call: dict[str, Any]
    """In OpenAI's form. Arguments that are no JSON object are an empty dict here."""
    arguments: Any
    """Parsed, if they were given as valid JSON text."""
    arguments_text: str | None
    """The arguments as they were given, if that was as text."""

    def with_function(self, **changes: Any) -> "ToolCall":
        """A copy in which `changes` replace keys of the call's function."""
        call = self.call | {"function": self.call["function"] | changes}
        # A call that came without "function" has these keys at its top as well.
        call |= {key: value for key, value in changes.items() if key in self.call}
        return self._replace(call=call)

    def arguments_as_text(self) -> str:
        return self.arguments_text or json.dumps(self.arguments, ensure_ascii=False, default=str)


class Message(NamedTuple):
    """A checked message, not yet in the form that a particular template reads."""

    role: str
    parts: list[dict[str, Any]]
    """Each has the type "text" and a "text", or the type "image"."""
    images: Sequence[Any] = ()
    tool_calls: Sequence[ToolCall] = ()
    fields: Mapping[str, Any] = {}
    """All other keys, such as "name" and "reasoning"."""


def read_conversation(given: Any, takes_images: bool) -> list[Message]:
    messages = checks.listed("a conversation", given)
    if not messages:
        raise ValueError("a conversation is empty")
    return [_read_message(message, takes_images) for message in messages]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def developer_as_system(messages: list[Message]) -> list[Message]:
    """As in vLLM, all instructions become one system message at the start."""
    instructions = [message for message in messages if message.role in ("developer", "system")]
    others = [message for message in messages if message.role not in ("developer", "system")]
    if len(instructions) == 1 and messages[0] is instructions[0]:
        return [instructions[0]._replace(role="system"), *others]

    texts = filter(None, map(joined_text, instructions))
    image_parts = [part for each in instructions for part in each.parts if part["type"] == "image"]
    merged = Message(
        role="system",
        parts=[*image_parts, text_part("\n\n".join(texts))],
        images=[image for each in instructions for image in each.images],
        tool_calls=[call for each in instructions for call in each.tool_calls],
        fields={key: value for each in instructions for key, value in each.fields.items()},
    )
    return [merged, *others]


def joined_text(message: Message) -> str:
    return "\n".join([part["text"] for part in message.parts if part["type"] == "text"])


def content_keys(message: Message) -> list[str]:
    return [
        key
        for key, value in message.fields.items()
        if _CONTENT_KEY.fullmatch(str(key)) and not (isinstance(value, Sized) and len(value) == 0)
    ]


def _read_message(given: Any, takes_images: bool) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        checks.refuse("a message", "a dict with 'role' and 'content'", given)
    role = given["role"]
    content = given.get("content")
    if isinstance(content, str) and given.keys() == _PLAIN_KEYS:
        return Message(role, [text_part(checks.text("a message's content", content))])

    # Tables and OpenAI's client write None for each key that a message lacks.
    fields = {
        key: value for key, value in given.items() if key not in _MESSAGE_KEYS and value is not None
    }
    reasoning = fields.get("reasoning", fields.get("reasoning_content"))
    if reasoning is not None:  # templates read one name or the other
        fields["reasoning"] = checks.text("a message's reasoning", reasoning)
        fields["reasoning_content"] = reasoning

    calls = given.get("tool_calls")
    tool_calls = []
    if calls is not None:
        tool_calls = [_read_call(call) for call in checks.listed("tool_calls", calls)]
    if content is None:
        may_be_empty = "content" in given and role in ("assistant", "tool")
        if not (may_be_empty or tool_calls or reasoning):
            checks.refuse("a message", "a dict with 'content' or 'tool_calls'", given)
        content = []
    parts, images = _read_content(content, takes_images)
    return Message(role, parts, images, tool_calls, fields)


def _read_content(content: Any, takes_images: bool) -> tuple[list[dict[str, Any]], list[Any]]:
    if isinstance(content, str):
        content = [content]
    if isinstance(content, bytes | Mapping) or not hasattr(content, "__len__"):
        checks.refuse("a message's content", "a string or a list of parts", content)
    parts = []
    images = []
    for given in content:
        if isinstance(given, str):
            parts.append(text_part(checks.text("a message's content", given)))
            continue
        part = checks.mapping("a part of a message", given)
        part = {key: value for key, value in part.items() if value is not None}
        extra = {key: value for key, value in part.items() if key not in _PART_KEYS}
        kind = _part_type(part, takes_images)
        if kind in _TEXT_KEYS:
            text = checks.text("a part's text", part.get(_TEXT_KEYS[kind]))
            parts.append(text_part(text) | extra)
        else:
            parts.append({"type": "image"} | extra)
            images.append(_read_image(part))
    return parts, images


def _part_type(part: dict[str, Any], takes_images: bool) -> str:
    has_image = not part.keys().isdisjoint(_IMAGE_KEYS)
    if has_image and part.get("text"):
        raise ValueError("a part of a message has both text and an image; give each its own part")
    kind = part.get("type", "image" if has_image else "text")
    if kind in _IMAGE_TYPES and not takes_images:
        checks.refuse("a part of a message", "a dict of type 'text' for this model", part)
    known = [*_TEXT_KEYS, *_IMAGE_TYPES] if takes_images else _TEXT_KEYS
    return checks.choice("the type of a part", kind, known)


def _read_image(part: dict[str, Any]) -> Any:
    for key in _IMAGE_KEYS:
        if key in part:
            image = part[key]
            return image.get("url") if isinstance(image, Mapping) else image
    checks.refuse("an image's part", f"a dict with one of {', '.join(_IMAGE_KEYS)}", part)


def _read_call(given: Any) -> ToolCall:
    call = checks.mapping("a tool call", given)
    if call.get("type") not in (None, "function"):
        checks.refuse("the type of a tool call", "'function'", call["type"])
    is_flat = "function" not in call and "name" in call  # as some data sets have it
    function = checks.mapping("a tool call's function", call if is_flat else call.get("function"))
    given_arguments = function.get("arguments")
    text = given_arguments if isinstance(given_arguments, str) else None
    arguments = given_arguments if text is None else _parse_arguments(text)
    if arguments is None or isinstance(arguments, Mapping):
        arguments = dict(arguments or {})
    function["arguments"] = arguments if isinstance(arguments, dict) else {}
    if is_flat:
        call |= function
    call["function"] = function
    return ToolCall(call, arguments, text)


def _parse_arguments(text: str) -> Any:
    """Invalid JSON stays text: a model wrote it, and an error would fail every later turn."""
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError):
        return text
