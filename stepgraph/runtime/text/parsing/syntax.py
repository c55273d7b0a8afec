"""How the text between a format's markers spells calls."""

from collections.abc import Hashable
from typing import Protocol

from stepgraph.runtime.text.parsing.tools import Call, Tool


class CallSyntax(Hashable, Protocol):
    is_json: bool
    """Whether a marker inside a JSON string is text."""

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        """At least one call, and the text after them. A `ValueError` if `body` is malformed."""
        ...

    def write(self, calls: list[Call]) -> list[str]:
        """The bodies that `read` takes back."""
        ...
