"""Checks of single values. Each returns the value, or raises a `ValueError` that names it."""

import math
import numbers
import os
import pkgutil
import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from stepgraph.config import hints

_MAX_NAMES_LISTED = 8
MAX_LIST_LENGTH = 2**25
"""Of any list argument. A `range` can be far longer than memory, so lengths are checked first."""


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def integer(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    whole = type(value) is int or (
        isinstance(value, numbers.Integral) and not isinstance(value, bool)
    )
    if not whole or not low <= value <= high:
        refuse(name, f"an integer from {low} to {high}", value)
    return int(value)


def number(
    name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number from `low` to `high`; with `above`, `low` itself is out."""
    real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not (real and low <= value <= high and abs(value) < 1e308) or (above and value == low):
        upper = f" and at most {high}" if high < math.inf else ""
        refuse(name, f"a finite number {'above' if above else 'at least'} {low}{upper}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, "True or False", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at character {error.start}") from None
    return value


def length(name: str, value: Any) -> int:
    try:
        return len(value)
    except OverflowError:
        raise ValueError(f"{name} has more than {sys.maxsize} entries") from None
    except TypeError:  # an array without dimensions
        refuse(name, "a list", value)


def listed(name: str, value: Any, max_length: int = MAX_LIST_LENGTH) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        refuse(name, "a list", value)
    if length(name, value) > max_length:
        raise ValueError(f"{name} has {len(value)} entries; the limit is {max_length}")
    return list(value)


def mapping(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        refuse(name, "a dict", value)
    return dict(value)


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        refuse(name, "a name or a path", value)
    return os.fspath(value)


def imported(name: str, value: str) -> Any:
    """The object that "module:name" or "module.name" stands for."""
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {name}={value!r}: {error}") from error


def choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in list(choices):
        refuse(name, f"one of {', '.join(map(repr, choices))}", value)
    return value


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name. It names another only if that was meant."""
    name = str(name)
    names = [str(other) for other in known]
    if ours := hints.our_name_for(name, names):
        return hints.ADVICE.get(name, f"use {ours!r}")
    if spelling := hints.intended_spelling(name, names):
        return f"the nearest known one is {spelling!r}"
    if 0 < len(names) <= _MAX_NAMES_LISTED:
        return f"the known ones are {', '.join(map(repr, sorted(names)))}"
    return "no known name is like it"
