"""Checks on the fields of a `quantization_config`. `name` is the scheme's, for the messages."""

from collections.abc import Iterator
from typing import Any

from stepgraph.config import checks
from stepgraph.kernels.linear.weight import INT4_PACK_SIZE
from stepgraph.models.quantization.method import ConfigFields


def lowercase(fields: ConfigFields, field: str) -> Any:
    """The field's value, or None. Libraries take names in either case."""
    value = fields.get(field)
    return value.lower() if isinstance(value, str) else value


def require(name: str, fields: ConfigFields, **allowed: tuple[Any, ...]) -> None:
    """Each field must have one of its allowed values. None allows it to be absent."""
    for field, values in allowed.items():
        if lowercase(fields, field) not in values:
            value = fields.get(field)
            known = ", ".join(repr(x) for x in values if x not in (None, {})) or "none"
            raise ValueError(f"{name} with {field}={value!r} is not supported; known: {known}")


def layer_settings(name: str, fields: ConfigFields) -> Iterator[tuple[str, ConfigFields]]:
    """The config's own settings, then those of each override, with a name for the messages.

    GPTQModel's `dynamic` and AutoRound's `extra_config` give layers settings of their own.
    """
    yield name, fields
    for field in ("dynamic", "extra_config"):
        for layers, overrides in checks.mapping(field, fields.get(field) or {}).items():
            if not isinstance(overrides, dict):
                continue
            stated = {key: value for key, value in overrides.items() if value is not None}
            if stated.get("bits") not in (16, 32):  # which leave a layer unquantized
                yield f"{name} whose {field} has {layers!r}", {**fields, **stated}


def checked_group_size(name: str, size: Any) -> int | None:
    """None means one group for each row."""
    if size in (None, -1):
        return None
    if not isinstance(size, int) or size < INT4_PACK_SIZE or size & (size - 1):
        raise ValueError(
            f"{name} with groups of {size!r} is not supported; "
            f"use a power of two from {INT4_PACK_SIZE}"
        )
    return size


def checked_block_size(name: str, sides: Any) -> tuple[int, int | None]:
    """A scale block's height, and its width as a group size. Without blocks, each row has one."""
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        return 1, checked_group_size(name, sides)
    height, width = sides
    if height != 1:
        height = checked_group_size(name, height) or 1
    return height, checked_group_size(name, width)
