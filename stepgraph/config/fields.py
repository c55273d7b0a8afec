"""Declaring a field once, with its type, check, description and default:

    block_size: Annotated[int, integer_in(1, 4096), "Tokens in a block of the KV cache."] = 16

A check takes the field's name and a value that is not None. It returns the value to store, or
raises a `ValueError` that names the field.

These are standard dataclasses because pydantic would add about 150 ms to `import stepgraph`.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, dataclass_transform, get_args, get_origin

from stepgraph.config import checks

Check = Callable[[str, Any], Any]
_Config = TypeVar("_Config")


class Declaration(NamedTuple):
    """What a class declares about one of its fields."""

    name: str
    type: Any
    """Of the stored value. The check may take other forms too, such as a dict for a config."""
    check: Check
    description: str
    default: Any
    """`dataclasses.MISSING` if the field is required, or has a default factory."""


def declarations(config_class: type) -> list[Declaration]:
    declared = []
    for field in dataclasses.fields(config_class):
        if get_origin(field.type) is not Annotated:
            continue  # a user's subclass may add plain fields
        field_type, check, description = get_args(field.type)
        declared.append(Declaration(field.name, field_type, check, description, field.default))
    return declared


@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field,))
def argument_group(group: type[_Config]) -> type[_Config]:
    """Make a class of fields for `EngineConfig` to inherit. It is never instantiated itself."""
    return dataclasses.dataclass(group, kw_only=True, init=False, repr=False, eq=False)


def documented(config_class: type[_Config]) -> type[_Config]:
    """Make `help` show a dataclass's plain types in its signature, and describe each field."""
    declared = declarations(config_class)
    config_class.__init__.__annotations__ = {field.name: field.type for field in declared}
    extend_docstring(config_class, describe("Fields", declared))
    return config_class


def describe(title: str, declared: Iterable[Declaration]) -> str:
    """A section of a docstring, with an entry for each field."""
    lines = [f"{title}:"]
    for field in declared:
        if field.default in (None, (), dataclasses.MISSING):
            lines.append(f"    {field.name}")
        else:
            lines.append(f"    {field.name} (default {field.default!r})")
        lines.append(f"        {field.description}")
    return "\n".join(lines)


def extend_docstring(documented_class: type, text: str) -> None:
    written = inspect.cleandoc(documented_class.__doc__ or "")  # `python -OO` strips it
    documented_class.__doc__ = f"{written}\n\n{text}"


def check_fields(config: Any) -> None:
    """Replace each field by what its check returns. None stands for the default."""
    for field in declarations(type(config)):
        value = getattr(config, field.name)
        if value is not None:
            setattr(config, field.name, field.check(field.name, value))
        elif field.default is not dataclasses.MISSING:
            setattr(config, field.name, field.default)


def build_config(config_class: type[_Config], arguments: Mapping[str, Any]) -> _Config:
    """Call the class with these arguments. None means the default."""
    _refuse_unknown(arguments, [field.name for field in declarations(config_class)])
    return config_class(**{name: value for name, value in arguments.items() if value is not None})


def with_hints(config_class: type[_Config]) -> type[_Config]:
    """Make a dataclass's `TypeError` for an unknown argument say what was meant."""
    initialize = config_class.__init__
    known = list(inspect.signature(config_class).parameters)

    @functools.wraps(initialize)
    def initialize_or_hint(self: _Config, /, *positional: Any, **arguments: Any) -> None:
        try:
            initialize(self, *positional, **arguments)
        except TypeError:
            _refuse_unknown(arguments, known)
            raise

    config_class.__init__ = initialize_or_hint  # type: ignore[assignment,method-assign]
    return config_class


def _refuse_unknown(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise TypeError(f"unknown argument {name!r}; {checks.nearest(name, known)}") from None


def integer_in(low: int, high: int = 2**31 - 1) -> Check:
    return lambda name, value: checks.integer(name, value, low, high)


def number_in(low: float, high: float = math.inf, *, above: bool = False) -> Check:
    """With `above`, `low` itself is out."""
    return lambda name, value: checks.number(name, value, low, high, above=above)


def one_of(*choices: str) -> Check:
    return lambda name, value: checks.choice(name, value, choices)


def nested(config_class: type) -> Check:
    """Takes a dict of the class's fields, or an instance, which is copied and checked again."""

    def check(name: str, value: Any) -> Any:
        arguments = vars(value) if isinstance(value, config_class) else checks.mapping(name, value)
        return build_config(config_class, arguments)

    return check
