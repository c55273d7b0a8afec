"""Bytes to text. What cannot be decoded is marked, so that it fails only its own row."""

import codecs
import io
from typing import IO, Any

UNDECODED = "\udcff"
BYTE_ORDER_MARK = "\ufeff"


def _mark_undecoded(error: Any) -> tuple[str, int]:
    return UNDECODED, error.end


codecs.register_error("stepgraph.mark", _mark_undecoded)


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from None


def decode(file: IO[bytes], encoding: str, newline: str | None = None) -> IO[str]:
    return io.TextIOWrapper(file, encoding, errors="stepgraph.mark", newline=newline)
