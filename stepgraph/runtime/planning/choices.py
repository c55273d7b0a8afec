"""The record of what was chosen and why, which `LLM.explain` prints."""

from typing import NamedTuple, TypeVar

_Value = TypeVar("_Value")


class Choice(NamedTuple):
    value: str
    reason: str


class Choices(dict[str, Choice]):
    """By the name of the setting."""

    def choose(self, name: str, asked: _Value | None, automatic: _Value, reason: str) -> _Value:
        """What the user asked for, or else `automatic` for this reason."""
        value = automatic if asked is None else asked
        shown = getattr(value, "name", None) or str(value).removeprefix("torch.")
        self[name] = Choice(shown, reason if asked is None else "asked for")
        return value
