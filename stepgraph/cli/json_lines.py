"""What the writers of a job's results share: encoding a value, and ordering lines by index."""

import array
import json
from collections.abc import Iterator
from typing import IO, Any

_ENCODER = json.JSONEncoder(ensure_ascii=False)


def encode_json(value: Any) -> bytes:
    """With lone surrogates escaped, so that it is valid UTF-8."""
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def lines_by_index(file: IO[bytes], indices: array.array, offsets: array.array) -> Iterator[bytes]:
    """The last line of each index, in their order. The arrays have an entry for each line.

    Only offsets are sorted, so no lines are held in memory.
    """
    import numpy as np

    _, from_end = np.unique(np.asarray(indices)[::-1], return_index=True)
    for position in from_end:
        file.seek(offsets[-1 - position])
        yield file.readline()
