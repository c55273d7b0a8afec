"""Parsing harmony's channels, as they are generated, into content, reasoning and tool calls.

The library's parser raises on a malformed header, and cannot follow a stop string's cut.
"""

import enum
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepgraph.runtime.text.harmony import tokens
from stepgraph.runtime.text.harmony.splitter import SpecialTokens, TokenSplitter
from stepgraph.runtime.text.parsing.builder import MessageBuilder
from stepgraph.runtime.text.parsing.json_syntax import read_arguments
from stepgraph.runtime.text.parsing.message import MessageParser, finish_reason
from stepgraph.runtime.text.parsing.tools import Tool, ToolChoice

_ENDS = (tokens.END, tokens.CALL, tokens.RETURN)
_OTHER_ROLES = ("system", "developer", "user", "tool", tokens.FUNCTIONS)
_RECIPIENT = "to="
_HEADER = re.compile(
    r"(?:<\|start\|>(?P<role>[^\s<]*)"
    r"|\s*<\|channel\|>(?P<channel>\w*)"
    r"|\s*to=(?P<recipient>[^\s<]*)"
    r"|\s*<\|constrain\|>\w*)*"
)
"""A model may write its fields in any order, and repeat them."""


class HarmonyFormat(NamedTuple):
    """What to look for in the answers to one request."""

    special: SpecialTokens
    skips_special_tokens: bool
    include_reasoning: bool
    choice: ToolChoice
    tools: list[Tool]
    parallel_tool_calls: bool
    open_header: str | None
    """That of the message which the prompt leaves open, if it does."""


class _Body(enum.Enum):
    """What the text of a message is."""

    REASONING = enum.auto()
    CONTENT = enum.auto()
    ARGUMENTS = enum.auto()
    FORCED_ARGUMENTS = enum.auto()
    """A grammar vouches for them, so they are reported as they are written."""
    OF_ANOTHER_ROLE = enum.auto()


class HarmonyParser(MessageParser):
    """Owns the harmony message that is being written, and the chat message that all add up to."""

    def __init__(self, form: HarmonyFormat) -> None:
        self._format = form
        self._splitter = TokenSplitter(form.special)
        self._builder = MessageBuilder(
            frozenset(), form.include_reasoning, form.parallel_tool_calls
        )
        self._body: _Body | None = None  # None in a header
        self._held: list[str] = []  # a header, or arguments
        self._in_marked_header = False
        self._function = ""
        self._has_text: set[_Body] = set()
        self._is_new_body = False
        self._last_token: int | None = None
        if form.open_header:
            self._start_body(form.open_header)

    def feed(self, text: str, is_last: bool, token_ids: Sequence[int] = ()) -> dict[str, Any]:
        for piece, is_token in self._splitter.split(text, token_ids, is_last):
            if is_token:
                self._read_token(piece)
            else:
                self._read_text(piece)
        if len(token_ids):
            self._last_token = token_ids[-1]
        if is_last:
            # The text lacks a token that stopped it.
            self._end_message(self._last_token == self._format.special.ids[tokens.CALL])
            self._builder.finish()
        return self._builder.take_delta()

    def message(self) -> dict[str, Any]:
        return self._builder.message()

    def finish_reason(self, engine_reason: str) -> str:
        return finish_reason(engine_reason, self._builder.has_calls, self._format.choice)

    def _read_token(self, token: str) -> None:
        in_header = self._body is None
        if token in (*_ENDS, tokens.START) or (token == tokens.CHANNEL and not in_header):
            self._end_message(token == tokens.CALL)
            in_header = True
        if token in _ENDS:
            return
        if in_header and token == tokens.MESSAGE:
            self._start_body("".join(self._held))
        elif in_header and token in tokens.TOKENS:
            self._held.append(token)
            self._in_marked_header = True
        elif not self._format.skips_special_tokens:
            self._read_text(token)

    def _read_text(self, piece: str) -> None:
        if self._body is None:
            self._read_header(piece)
        elif self._body is _Body.ARGUMENTS:
            self._held.append(piece)
        elif self._body is _Body.FORCED_ARGUMENTS:
            self._builder.add_arguments(piece)
        elif self._body is not _Body.OF_ANOTHER_ROLE:
            self._add_text(self._body, piece)

    def _read_header(self, piece: str) -> None:
        """Text where a header should begin is content, so a stream does not wait for its end."""
        self._held.append(piece)
        if self._in_marked_header:
            return
        text = "".join(self._held)
        if not _RECIPIENT.startswith(text.lstrip()[: len(_RECIPIENT)]):
            self._start_body("")
            self._read_text(text)

    def _add_text(self, body: _Body, piece: str) -> None:
        """Messages of one kind are joined by line breaks."""
        if self._is_new_body and body in self._has_text:
            piece = f"\n{piece}"
        self._is_new_body = False
        self._has_text.add(body)
        if body is _Body.REASONING:
            self._builder.add_reasoning(piece)
        else:
            self._builder.add_content(piece)

    def _start_body(self, header: str) -> None:
        fields = _header_fields(header)
        self._held = []
        self._is_new_body = True
        self._function = self._function_named(fields["recipient"] or "")
        if _is_of_another_role(fields):
            self._body = _Body.OF_ANOTHER_ROLE
        elif self._function and self._format.choice.is_forced:
            self._body = _Body.FORCED_ARGUMENTS
            self._builder.add_call(self._function, "")
        elif self._function:
            self._body = _Body.ARGUMENTS
        else:
            channel = fields["channel"] or fields["role"]
            self._body = _Body.REASONING if channel == "analysis" else _Body.CONTENT

    def _function_named(self, recipient: str) -> str:
        """Empty if the message is no call. Models sometimes leave out the prefix."""
        names = [tool.name for tool in self._format.tools]
        if names and recipient.startswith(tokens.FUNCTIONS):
            return recipient.removeprefix(tokens.FUNCTIONS)
        return recipient if recipient in names else ""

    def _end_message(self, is_call: bool) -> None:
        if self._body is None and self._held:
            self._recover_body("".join(self._held))
        if self._body is _Body.ARGUMENTS and (self._held or is_call):
            self._add_call("".join(self._held) or "{}")
        self._body = None
        self._held = []
        self._in_marked_header = False

    def _recover_body(self, text: str) -> None:
        """Read a message that has no MESSAGE token. A header that was cut off gives nothing."""
        fields = _header_fields(text)
        rest = text[fields.end() :].lstrip()
        if fields["recipient"]:
            rest = "".join(rest.partition("{")[1:])  # after the content type
        if fields.end() and _RECIPIENT.startswith(rest):
            return
        self._start_body(fields[0])
        self._read_text(rest if fields.end() else text)

    def _add_call(self, text: str) -> None:
        """A delta cannot be taken back, so a call waits until it is whole."""
        try:
            arguments = read_arguments(text)
        except (ValueError, RecursionError):
            self._add_text(_Body.CONTENT, text)
        else:
            self._builder.add_call(self._function, arguments)


def _is_of_another_role(fields: re.Match[str]) -> bool:
    """A word that is no role, such as a channel's name, is a slip in the assistant's header."""
    role = fields["role"] or "assistant"
    is_result = role != "assistant" and fields["recipient"] == "assistant"
    return is_result or role.startswith(_OTHER_ROLES)


def _header_fields(text: str) -> re.Match[str]:
    fields = _HEADER.match(text)
    assert fields, "the pattern matches an empty text"
    return fields
