"""Where media come from, and the optional libraries that read them. Nothing is ever fetched."""

import base64
import importlib
import os
import re
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

MAX_FILE_BYTES = 2**29


def optional(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise ValueError(
            f"{purpose} needs {module.partition('.')[0]}, which does not import ({error}); "
            f"install stepgraph with its {extra} extra: pip install '.[{extra}]'"
        ) from None


def is_encoded(given: object) -> bool:
    return isinstance(given, bytes | bytearray | str | os.PathLike)


def encoded(given: Any) -> tuple[bytes, str]:
    """A file's bytes, from those, a path or a URL of `data:` or `file:`; and a name for errors."""
    if isinstance(given, bytes | bytearray):
        return bytes(_within_limit(given)), "the bytes"
    if isinstance(given, str):
        if given[:5].lower() == "data:":
            return _data_of(_within_limit(given)), "the data URL"
        if given.startswith("file://"):
            given = unquote(given.removeprefix("file://").removeprefix("localhost"))
        elif re.match(r"\w+://", given):
            raise ValueError(
                f"{given[:80]!r} is not fetched; download it, and pass a path, bytes or a data URL"
            )
    name = repr(os.fspath(given)[:200])
    try:
        status = (path := Path(given).expanduser()).stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            raise ValueError(f"it must be a file of at most {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes(), name
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def _within_limit(given: Any) -> Any:
    if len(given) > MAX_FILE_BYTES:
        raise ValueError(f"it has {len(given) >> 20} MiB; the limit is {MAX_FILE_BYTES >> 20}")
    return given


def _data_of(url: str) -> bytes:
    header, _, text = url.partition(",")
    data = unquote_to_bytes(text)
    if not header.lower().endswith(";base64"):
        return data
    try:  # encoders differ in their line breaks, alphabets and padding
        bare = b"".join(data.split()).rstrip(b"=")
        return base64.b64decode(bare + b"=" * (-len(bare) % 4), b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"the data URL is not base64: {error}") from None
