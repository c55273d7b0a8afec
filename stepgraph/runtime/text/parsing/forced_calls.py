"""Reading the calls that a grammar forces, as they are written."""

import json
import re

from stepgraph.runtime.text.parsing.builder import MessageBuilder
from stepgraph.runtime.text.parsing.json_scanner import JsonScanner

_NAME = re.compile(r'"name"\s*:\s*("(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|[^"\\\x00-\x1f])*+")')
_ARGUMENTS_DEPTH = 3
"""In the list, in a call, in its arguments."""


class ForcedCallReader:
    """Owns the position in a text that follows `calls_schema`.

    The grammar vouches for the form, so a call is reported as soon as its arguments begin.
    """

    def __init__(self, builder: MessageBuilder) -> None:
        self._builder = builder
        self._scanner = JsonScanner()
        self._depth = 0
        self._head: list[str] | None = []  # the text before a call's arguments; None inside them

    @property
    def in_string(self) -> bool:
        return self._scanner.in_string

    def read(self, piece: str) -> None:
        start = 0
        for index in self._scanner.scan(piece):
            if piece[index] in "{[":
                self._depth += 1
                if self._depth == _ARGUMENTS_DEPTH:
                    self._add(piece[start:index])
                    start = index
                    self._start_call()
            else:
                if self._depth == _ARGUMENTS_DEPTH and self._head is None:
                    self._add(piece[start : index + 1])
                    start = index + 1
                    self._head = []
                self._depth -= 1
        self._add(piece[start:])

    def finish(self) -> None:
        """An answer that was cut off before its first arguments is content."""
        if not self._builder.has_calls:
            self._builder.add_content("".join(self._head or ()))

    def _add(self, text: str) -> None:
        if self._head is not None:
            self._head.append(text)
        elif text:
            self._builder.add_arguments(text)

    def _start_call(self) -> None:
        head = "".join(self._head or ())
        self._head = []
        if name := _NAME.search(head):
            self._builder.add_call(json.loads(name[1]), "")
            self._head = None
        elif not self._builder.has_calls:  # no grammar held, so this is no call
            self._builder.add_content(head)
