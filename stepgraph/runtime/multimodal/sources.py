"""Reading media files from bytes, paths and data URLs. Nothing is fetched from the network."""

import base64
import importlib
import io
import os
import re
import stat
from pathlib import Path
from typing import Any, BinaryIO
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
    file, name = open_encoded(source, MAX_FILE_BYTES)
    try:
        with file:
            return file.read(), name
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None


def open_encoded(source: Any, max_bytes: int | None) -> tuple[BinaryIO, str]:
    """The same as a file that the caller must close. With None, it may have any size."""
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(_within_limit(source, max_bytes)), "the bytes"
    if isinstance(source, str):
        if source[:5].lower() == "data:":
            return io.BytesIO(_decode_data_url(_within_limit(source, max_bytes))), "the data URL"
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
        is_too_large = max_bytes is not None and status.st_size > max_bytes
        if not stat.S_ISREG(status.st_mode) or is_too_large:
            limit = "" if max_bytes is None else f" of at most {max_bytes >> 20} MiB"
            raise ValueError(f"it must be a file{limit}")
        return path.open("rb"), name
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def _within_limit(source: Any, max_bytes: int | None) -> Any:
    if max_bytes is not None and len(source) > max_bytes:
        raise ValueError(f"it has {len(source) >> 20} MiB; the limit is {max_bytes >> 20}")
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
