"""Reading media files from bytes, paths and data URLs. Nothing is fetched from the network."""

import base64
import importlib
import os
import re
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

MAX_FILE_BYTES = 2**29


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise ValueError(
            f"{purpose} needs {module.partition('.')[0]}, which does not import ({error}); "
            f"install stepgraph with its {extra} extra: pip install '.[{extra}]'"
        ) from None


def is_encoded(source: object) -> bool:
    """Whether it is a file's bytes or location, rather than decoded pixels or samples."""
    return isinstance(source, bytes | bytearray | str | os.PathLike)


def read_encoded(source: Any) -> tuple[bytes, str]:
    """Read bytes, a path, or a `data:` or `file:` URL. Returns the bytes and a name for errors."""
    if isinstance(source, bytes | bytearray):
        return bytes(_within_limit(source)), "the bytes"
    if isinstance(source, str):
        if source[:5].lower() == "data:":
            return _decode_data_url(_within_limit(source)), "the data URL"
        if source.startswith("file://"):
            source = unquote(source.removeprefix("file://").removeprefix("localhost"))
        elif re.match(r"\w+://", source):
            raise ValueError(
                f"{source[:80]!r} is not fetched; download it, and pass a path, bytes or a data URL"
            )
    name = repr(os.fspath(source)[:200])
    try:
        path = Path(source).expanduser()
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            raise ValueError(f"it must be a file of at most {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes(), name
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def _within_limit(source: Any) -> Any:
    if len(source) > MAX_FILE_BYTES:
        raise ValueError(f"it has {len(source) >> 20} MiB; the limit is {MAX_FILE_BYTES >> 20}")
    return source


def _decode_data_url(url: str) -> bytes:
    header, _, text = url.partition(",")
    data = unquote_to_bytes(text)
    if not header.lower().endswith(";base64"):
        return data
    try:  # encoders differ in their line breaks, alphabets and padding
        unpadded = b"".join(data.split()).rstrip(b"=")
        return base64.b64decode(unpadded + b"=" * (-len(unpadded) % 4), b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"the data URL is not base64: {error}") from None
