"""Turning OpenAI's chat messages into harmony's, or into those that its chat template reads."""

from typing import NamedTuple

from stepgraph.config import checks
from stepgraph.runtime.text.chat.messages import (
    Message,
    ToolCall,
    content_keys,
    developer_as_system,
    joined_text,
)
from stepgraph.runtime.text.harmony.tokens import FUNCTIONS

_INSTRUCTING_ROLES = ("system", "developer")
_ROLES = (*_INSTRUCTING_ROLES, "user", "assistant", "tool")


class HarmonyMessage(NamedTuple):
    role: str
    text: str
    channel: str | None = None
    recipient: str | None = None
    name: str | None = None
    """Of the tool that wrote it."""


def harmony_messages(messages: list[Message], starts_turn: bool) -> list[HarmonyMessage]:
    """Without the reasoning of earlier turns, which the model expects to be gone.

    Unless the prompt `starts_turn`, an answer at the end belongs to the current one.
    """
    answered = _answered_calls(messages)
    written = []
    for index, message in enumerate(messages):
        _check(message)
        text = joined_text(message)
        if message.role == "assistant":
            written += _assistant_messages(message)
        elif message.role == "tool":
            name = FUNCTIONS + _name(answered[index])
            written.append(HarmonyMessage("tool", text, "commentary", "assistant", name))
        else:
            written.append(HarmonyMessage("user" if message.role == "user" else "developer", text))
    ended = written if starts_turn else written[:-1]
    last_final = max((i for i, each in enumerate(ended) if each.channel == "final"), default=0)
    earlier = [each for each in written[:last_final] if each.channel != "analysis"]
    return earlier + written[last_final:]


def template_messages(messages: list[Message]) -> list[Message]:
    """As gpt-oss's template needs them, or it would drop parts of the conversation.

    It reads instructions only at the start and reasoning only as "thinking". It shows one call of
    a message, and takes a result to be that of the call before it.
    """
    if any(message.role in _INSTRUCTING_ROLES for message in messages):
        messages = developer_as_system(messages)
    answered = _answered_calls(messages)
    written = []
    for message in messages:
        if message.role == "tool":
            continue
        thinking = _reasoning(message)
        if not message.tool_calls:
            fields = {**message.fields, "thinking": thinking} if thinking else message.fields
            written.append(message._replace(fields=fields))
            continue
        # It also refuses a call that has both texts, and shows either as reasoning.
        thinking = "\n".join(filter(None, [thinking, joined_text(message)]))
        fields = {**message.fields, "thinking": thinking}
        for call in message.tool_calls:
            written.append(Message(message.role, [], tool_calls=[call], fields=fields))
            written += [messages[index] for index, other in answered.items() if other is call]
            fields = {}
    return written


def _check(message: Message) -> None:
    checks.choice("a message's role", message.role, _ROLES)
    dropped = [f"the key {key!r}" for key in content_keys(message)]
    if message.tool_calls and message.role != "assistant":
        dropped.append("a tool call")
    if dropped:
        raise ValueError(
            f"the harmony format has no place for {dropped[0]} of a message with the role "
            f"{message.role!r}; remove that"
        )


def _assistant_messages(message: Message) -> list[HarmonyMessage]:
    written = []
    if reasoning := _reasoning(message):
        written.append(HarmonyMessage("assistant", reasoning, "analysis"))
    if text := joined_text(message):
        channel = "commentary" if message.tool_calls else "final"
        written.append(HarmonyMessage("assistant", text, channel))
    for call in message.tool_calls:
        arguments = checks.text("a tool call's arguments", call.arguments_as_text())
        written.append(
            HarmonyMessage("assistant", arguments, "commentary", FUNCTIONS + _name(call))
        )
    return written


def _reasoning(message: Message) -> str:
    given = message.fields.get("reasoning", message.fields.get("thinking", ""))
    return checks.text("a message's thinking", given)


def _name(call: ToolCall) -> str:
    return checks.text("a tool call's name", call.call["function"].get("name"))


def _answered_calls(messages: list[Message]) -> dict[int, ToolCall]:
    """By the index of each result, its call. A result's header has the function's name."""
    answered: dict[int, ToolCall] = {}
    by_id: dict[str, ToolCall] = {}
    waiting: list[ToolCall] = []
    for index, message in enumerate(messages):
        if message.tool_calls:
            waiting = list(message.tool_calls)
            by_id |= {str(call.call["id"]): call for call in waiting if "id" in call.call}
        if message.role != "tool":
            continue
        # Some clients give all calls one id, so those without a result go first.
        call_id = str(message.fields.get("tool_call_id", ""))
        with_id = (x for x in waiting if "id" in x.call and str(x.call["id"]) == call_id)
        call = next(with_id, by_id.get(call_id))
        if call is None:
            call = _first_without_id(waiting, message)
        answered[index] = call
        waiting = [other for other in waiting if other is not call]
    return answered


def _first_without_id(waiting: list[ToolCall], result: Message) -> ToolCall:
    """Data sets leave out the ids of calls, of results or of both."""
    for call in waiting:
        lacks_id = "tool_call_id" not in result.fields or call.call.get("id") is None
        if lacks_id and result.fields.get("name") in (None, _name(call)):
            return call
    raise ValueError(
        "a message with the role 'tool' answers no earlier call; its tool_call_id must be the id "
        "of one"
    )
