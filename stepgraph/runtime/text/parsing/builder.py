"""Collecting an assistant's message in OpenAI's form, as deltas and as a whole."""

import secrets
import string
from typing import Any

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
"""Mistral's templates refuse any other id."""


class MessageBuilder:
    """Owns one message, and the part of it that no delta has had yet.

    Whitespace around reasoning and calls is layout, which a chat template writes again. So it is
    left out, and whitespace at the end of a text waits until it is known what follows.
    """

    def __init__(self, hidden: frozenset[str], keeps_reasoning: bool, parallel_calls: bool) -> None:
        """A piece of text that is in `hidden` is dropped."""
        self._hidden = hidden
        self._keeps_reasoning = keeps_reasoning
        self._parallel_calls = parallel_calls
        self._content = _Text(strips_start=False)
        self._reasoning = _Text(strips_start=True)
        self._calls: list[tuple[str, str, list[str]]] = []  # id, name, pieces of the arguments
        self._num_calls_taken = 0
        self._new_arguments: list[str] = []  # of the last call that a delta has had

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def add_content(self, piece: str) -> None:
        if piece not in self._hidden:
            self._content.add(piece)

    def start_reasoning(self) -> None:
        self._content.strips_start = True

    def add_reasoning(self, piece: str) -> None:
        if self._keeps_reasoning and piece not in self._hidden:
            self._reasoning.add(piece)

    def add_call(self, name: str, arguments: str) -> None:
        if self._calls and not self._parallel_calls:
            return
        self._content.strips_start = True
        call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
        self._calls.append((call_id, name, [arguments]))

    def add_arguments(self, piece: str) -> None:
        """More of the last call's."""
        self._calls[-1][2].append(piece)
        if len(self._calls) == self._num_calls_taken:
            self._new_arguments.append(piece)

    def finish(self) -> None:
        if not self._calls:
            self._content.keep_trailing_space()

    def take_delta(self) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        if reasoning := self._reasoning.take_new():
            delta["reasoning"] = reasoning
        if content := self._content.take_new():
            delta["content"] = content
        if calls := self._take_call_deltas():
            delta["tool_calls"] = calls
        return delta

    def message(self) -> dict[str, Any]:
        content = "".join(self._content.pieces)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if self._reasoning.pieces:
            message["reasoning"] = "".join(self._reasoning.pieces)
        if self._calls:
            message["content"] = content or None
            message["tool_calls"] = [_call(*call) for call in self._calls]
        return message

    def _take_call_deltas(self) -> list[dict[str, Any]]:
        deltas: list[dict[str, Any]] = []
        if self._new_arguments:
            function = {"arguments": "".join(self._new_arguments)}
            deltas.append({"index": self._num_calls_taken - 1, "function": function})
            self._new_arguments.clear()
        for index in range(self._num_calls_taken, len(self._calls)):
            deltas.append({"index": index, **_call(*self._calls[index])})
        self._num_calls_taken = len(self._calls)
        return deltas


class _Text:
    """Owns a growing text, without the whitespace at its end."""

    def __init__(self, strips_start: bool) -> None:
        self.strips_start = strips_start
        self.pieces: list[str] = []
        self._trailing_space: list[str] = []
        self._num_taken = 0

    def add(self, piece: str) -> None:
        body = piece.rstrip()
        if body:
            text = "".join(self._trailing_space) + body
            self.pieces.append(text.lstrip() if self.strips_start and not self.pieces else text)
            self._trailing_space.clear()
        if len(body) < len(piece):
            self._trailing_space.append(piece[len(body) :])

    def keep_trailing_space(self) -> None:
        if self.pieces or not self.strips_start:
            self.pieces += self._trailing_space
        self._trailing_space.clear()

    def take_new(self) -> str:
        new = self.pieces[self._num_taken :]
        self._num_taken = len(self.pieces)
        return "".join(new)


def _call(call_id: str, name: str, arguments: list[str]) -> dict[str, Any]:
    function = {"name": name, "arguments": "".join(arguments)}
    return {"id": call_id, "type": "function", "function": function}
