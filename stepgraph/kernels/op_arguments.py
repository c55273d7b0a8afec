"""Declaring an operation's arguments once, by name, as a NamedTuple.

A torch operation takes only a flat list of tensors and constants. Here its arguments are a
NamedTuple, whose fields may be groups: NamedTuples of their own, one level deep. The operation's
schema, `pack` and `unpack` all follow from that declaration.

A model packs tensors. A compiler pass unpacks a call's nodes, replaces some and packs them again.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, get_type_hints

from stepgraph.kernels.custom_op import define_op

_Arguments = TypeVar("_Arguments", bound=tuple[Any, ...])


class _Field(NamedTuple):
    """Where a field lies in the flat list: at one index or, for a group, in a slice."""

    location: Any
    group: Any  # the group's class, or None


def pack(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The flat positional arguments of the operation."""
    flat: tuple[Any, ...] = ()
    for value in arguments:
        flat += tuple(value) if isinstance(value, tuple) else (value,)
    return flat


def unpack(declaration: type[_Arguments], flat: Sequence[Any]) -> _Arguments:
    """The inverse of `pack`."""
    values = []
    for location, group in _fields(declaration):
        value = flat[location]
        values.append(value if group is None else tuple.__new__(group, value))
    return tuple.__new__(declaration, values)  # as `_make` does, without its cost on every call


def define_named_op(
    name: str,
    declaration: type[_Arguments],
    function: Callable[[_Arguments], Any],
    fake: Callable[[_Arguments], Any],
    mutates: tuple[str, ...] = (),
) -> None:
    """`define_op`, for a `function` and a `fake` that take the unpacked arguments.

    In `mutates`, a field of a group goes by both names, as in "layer_cache".
    """

    def run(*flat: Any) -> Any:
        return function(unpack(declaration, flat))

    def run_fake(*flat: Any) -> Any:
        return fake(unpack(declaration, flat))

    # torch infers the schema from this signature.
    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        _parameters(declaration), return_annotation=function.__annotations__["return"]
    )
    define_op(name, run, run_fake, mutates)


def _parameters(declaration: type, prefix: str = "") -> list[inspect.Parameter]:
    """A group's fields get its name as a prefix, as in `weight_scales`."""
    parameters = []
    for name, kind in get_type_hints(declaration).items():
        if _is_group(kind):
            parameters += _parameters(kind, prefix=f"{name}_")
        else:
            positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter(prefix + name, positional, annotation=kind))
    return parameters


@functools.cache
def _fields(declaration: type) -> list[_Field]:
    fields = []
    start = 0
    for kind in get_type_hints(declaration).values():
        if _is_group(kind):
            end = start + len(kind._fields)
            fields.append(_Field(slice(start, end), group=kind))
            start = end
        else:
            fields.append(_Field(start, group=None))
            start += 1
    return fields


def _is_group(kind: Any) -> bool:
    return hasattr(kind, "_fields")
