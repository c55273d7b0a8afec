"""Turning the values of a Parquet column into JSON values."""

import base64
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any


@dataclass(frozen=True)
class Conversion:
    fetch_as: Any
    """The DuckDB type to cast the column to."""
    convert: Callable[[Any], Any] = lambda value: value

    def to_json(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


def conversion_of(kind: Any) -> Conversion:
    """`kind` is a column's DuckDB type."""
    import duckdb

    text = duckdb.string_type()
    if str(kind) == "JSON":
        return Conversion(text, _parse_json)
    match kind.id:
        case "list" | "array":
            item = conversion_of(kind.children[0][1])
            return Conversion(duckdb.list_type(item.fetch_as), lambda x: list(map(item.to_json, x)))
        case "struct":
            fields = {name: conversion_of(child) for name, child in kind.children}
            return Conversion(
                duckdb.struct_type({name: field.fetch_as for name, field in fields.items()}),
                # A struct has every row's fields, and nulls would end up in schemas and prompts.
                lambda x: {k: fields[k].to_json(v) for k, v in x.items() if v is not None},
            )
        case "map":
            item = conversion_of(kind.children[1][1])
            return Conversion(
                duckdb.map_type(text, item.fetch_as),
                lambda x: {key: item.to_json(value) for key, value in x.items()},
            )
        case "variant":
            return Conversion(duckdb.sqltype("JSON"), _parse_json)
        case "float" | "double":
            # Through text, so that a 32-bit 0.1 is 0.1.
            return Conversion(text, _finite_float)
        case "decimal":
            return Conversion(kind, _number_of_decimal)
        case "blob":
            return Conversion(kind, _text_of_bytes)
        case name if name == "boolean" or name.endswith(("int", "integer")):
            return Conversion(kind)
    # Dates and times too: Python's would lose nanoseconds, and need pytz for a time zone.
    return Conversion(text)


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_constant=lambda _: None)


def _finite_float(text: str) -> float | None:
    value = float(text)
    return value if math.isfinite(value) else None


def _number_of_decimal(value: Decimal) -> int | float | str:
    if value.as_tuple().exponent == 0:
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else str(value)


def _text_of_bytes(value: bytes) -> str:
    try:
        return value.decode()  # some writers store strings as bytes
    except UnicodeDecodeError:
        # As a URL, so that an image or a clip can go into a prompt.
        return "data:application/octet-stream;base64," + base64.b64encode(value).decode()
