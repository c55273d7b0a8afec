"""Checks on the fields of a `quantization_config`. `name` is the scheme's, for the messages."""

from typing import Any

from stepgraph.config import checks
from stepgraph.kernels.linear.weight import INT4_PACK_SIZE
from stepgraph.models.quantization.method import ConfigFields


def require(name: str, fields: ConfigFields, **allowed: tuple[Any, ...]) -> None:
    """Each field must have one of its allowed values. None allows it to be absent."""
    for field, values in allowed.items():
        value = fields.get(field)
        lowercase = value.lower() if isinstance(value, str) else value
        if lowercase not in values:
            known = ", ".join(repr(x) for x in values if x not in (None, {})) or "none"
            raise ValueError(f"{name} with {field}={value!r} is not supported; known: {known}")


def require_four_bits_in_overrides(name: str, fields: ConfigFields) -> None:
    """GPTQModel's `dynamic` and AutoRound's `extra_config` give layers settings of their own."""
    for field in ("dynamic", "extra_config"):
        for layers, settings in checks.mapping(field, fields.get(field) or {}).items():
            if isinstance(settings, dict):  # at 16 bits or more, a layer is not quantized
                require(f"{name} whose {field} has {layers!r}", settings, bits=(4, 16, 32, None))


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


def checked_block_width(name: str, sides: Any) -> int | None:
    """The group size along the inputs, from a scale block's [height, width]."""
    if not isinstance(sides, list) or len(sides) != 2:
        return checked_group_size(name, sides)
    height, width = sides
    if height != 1:
        checked_group_size(name, height)
    return checked_group_size(name, width)
