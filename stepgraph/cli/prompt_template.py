"""`--template`: a prompt that is built from a row's columns."""

import json
import string
from collections.abc import Mapping
from typing import Any

_BRACES = "write {{ and }} for braces that are text"


class PromptTemplate:
    """Text in which `{name}` stands for a column. Unlike `str.format`, it evaluates nothing."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise ValueError(f"--template: {error}; {_BRACES}") from None
        for _, name, format_spec, conversion in parts:
            if name == "" or format_spec or conversion:
                raise ValueError(f"--template: braces hold a column's name alone; {_BRACES}")
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.columns = tuple(dict.fromkeys(name for _, name in self._parts if name))
        if not self.columns:
            raise ValueError("--template names no column; write one in braces, such as {text}")

    def fill(self, values: Mapping[str, Any]) -> str:
        """An empty cell gives no text, and any other value that is not a string gives its JSON."""
        if all(value is None for value in values.values()):
            raise ValueError(f"the template's columns are empty: {', '.join(self.columns)}")
        return "".join(literal + _text(name and values[name]) for literal, name in self._parts)


def _text(value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
