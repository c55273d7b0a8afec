"""One row of a batch job's input, whatever the format."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_ROW_CHARACTERS = 2**24


@dataclass(frozen=True)
class Row:
    index: int
    """Counts rows from 0, so blank lines and empty rows do not move it."""
    location: str
    """For messages: "line 7", or "row 7" where lines mean nothing."""
    checksum: int
    has_text_cells: bool
    """Whether every value is a str or None, as in CSV, so that numbers and JSON need parsing."""
    fields: Callable[[], dict[str, Any]] = field(repr=False, compare=False)
    """Returns a new dict of JSON values, or raises a `ValueError` if this row is bad."""


def checksum_of(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
