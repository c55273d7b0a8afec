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
    parse: Callable[[], dict[str, Any]] = field(repr=False, compare=False)

    def fields(self) -> dict[str, Any]:
        """A new dict of JSON values. Raises ValueError if this row is bad."""
        return self.parse()


def checksum_of(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
