"""Writing tools, calls and results into messages' text, for a template that would drop them."""

import functools
from typing import Any, Protocol

from stepgraph.runtime.text.chat.messages import Message, ToolCall, read_conversation, text_part
from stepgraph.runtime.text.chat.template import ChatTemplate

_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city."}},
    "required": ["city"],
}
_PROBE_FUNCTION = {"name": "clock", "description": "The time.", "parameters": _PROBE_PARAMETERS}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]
_PROBE_QUESTION = {"role": "user", "content": "What time is it?"}


class ToolWriter(Protocol):
    def describe_tools(self) -> str: ...

    def write_calls(self, calls: list[ToolCall]) -> str: ...


class ToolsAsText:
    """Owns what short probes have shown a template to render."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def rewrite(
        self, messages: list[Message], tools: list[Any] | None, writer: ToolWriter
    ) -> tuple[list[Message], list[Any] | None]:
        """The messages and tools to render. What the template can show is left as it is."""
        keeps_calls = all(map(self._shows_calls, messages))
        if not keeps_calls:
            messages = [x if self._shows_calls(x) else _calls_as_text(x, writer) for x in messages]
        if any(message.role == "tool" for message in messages):
            # Some templates take a result only after a call that they rendered themselves.
            shows_results = (keeps_calls and self._shows_one_call) or self._shows_result_after_text
            messages = messages if shows_results else _results_as_user(messages)
        if tools and not self._shows_tools:
            return _with_instruction(messages, writer.describe_tools()), None
        return messages, tools

    def _shows_calls(self, message: Message) -> bool:
        count = len(message.tool_calls)
        return count == 0 or (self._shows_one_call if count == 1 else self._shows_several_calls)

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return self._renders([_PROBE_QUESTION], _PROBE_TOOLS)

    @functools.cached_property
    def _shows_one_call(self) -> bool:
        return self._renders_turn({"tool_calls": [_probe_call(0)]}, 1)

    @functools.cached_property
    def _shows_several_calls(self) -> bool:
        return self._renders_turn({"tool_calls": [_probe_call(0), _probe_call(1)]}, 2)

    @functools.cached_property
    def _shows_result_after_text(self) -> bool:
        return self._renders_turn({"content": "A call."}, 1)

    def _renders_turn(self, answer: dict[str, Any], num_results: int) -> bool:
        results = [
            {"role": "tool", "content": "Noon.", "tool_call_id": _probe_call(number)["id"]}
            for number in range(num_results)
        ]
        conversation = [_PROBE_QUESTION, {"role": "assistant", **answer}, *results]
        return self._renders(conversation, _PROBE_TOOLS if self._shows_tools else None)

    def _renders(self, conversation: list[Any], tools: list[Any] | None) -> bool:
        try:
            self._template.render(read_conversation(conversation, takes_images=False), tools)
        except ValueError:
            return False
        return True


def _probe_call(number: int) -> dict[str, Any]:
    function = {"name": "clock", "arguments": {"city": "Oslo"}}
    return {"id": f"call{number:05d}", "type": "function", "function": function}


def _calls_as_text(message: Message, writer: ToolWriter) -> Message:
    parts = [part for part in message.parts if part.get("text") != ""]
    parts.append(text_part(writer.write_calls(list(message.tool_calls))))
    return message._replace(parts=parts, tool_calls=())


def _results_as_user(messages: list[Message]) -> list[Message]:
    """Results in a row, and a user's message after them, become one: roles must often alternate."""
    rewritten: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message.role == "tool"
        if is_result:
            parts = [text_part("The function returned:"), *message.parts]
            message = message._replace(role="user", parts=parts)
        if follows_result and message.role == "user":
            before = rewritten.pop()
            message = message._replace(
                parts=before.parts + message.parts, images=[*before.images, *message.images]
            )
        rewritten.append(message)
        follows_result = is_result
    return rewritten


def _with_instruction(messages: list[Message], text: str) -> list[Message]:
    """It joins the first message, since some templates take no system message."""
    first, *others = messages
    if first.role in ("system", "developer"):
        parts = [*first.parts, text_part(f"\n{text}")]
    else:
        parts = [text_part(f"{text}\n"), *first.parts]
    return [first._replace(parts=parts), *others]
