"""The hashes by which the prefix cache and the KV connectors find a full block."""

import hashlib
from collections.abc import Sequence

import numpy as np

_MIN_REMEMBERED_TOKENS = 256
"""A shorter prompt is hashed sooner than it is compared and copied."""


class BlockHasher:
    """Owns the hashes of the last prompt, so that a prefix of consecutive prompts is hashed once.

    A block's hash covers the previous block's hash, its own tokens, the `hash_lookahead` tokens
    after them, and its entry of `extra_keys` if it has one. The chain starts from `salt`.
    """

    def __init__(self, block_size: int, hash_lookahead: int) -> None:
        self._block_size = block_size
        self._lookahead = hash_lookahead
        self._last_tokens = np.zeros(0, np.int32)
        self._last_keys: tuple[bytes, Sequence[bytes]] = (b"", ())
        self._last_hashes: list[bytes] = []

    def extend(
        self, hashes: list[bytes], tokens: np.ndarray, salt: bytes, extra_keys: Sequence[bytes]
    ) -> None:
        """Append to `hashes` those of the full blocks of `tokens` that it lacks."""
        if hashes or len(tokens) < _MIN_REMEMBERED_TOKENS:
            self._hash_remaining(hashes, tokens, salt, extra_keys)
            return
        if (salt, extra_keys) == self._last_keys:
            num_common = common_prefix_length(tokens, self._last_tokens)
            hashes += self._last_hashes[: max(0, num_common - self._lookahead) // self._block_size]
        self._hash_remaining(hashes, tokens, salt, extra_keys)
        self._last_tokens = tokens.copy()  # it may be a view of a slot's row
        self._last_keys = (salt, extra_keys)
        self._last_hashes = hashes.copy()

    def _hash_remaining(
        self, hashes: list[bytes], tokens: np.ndarray, salt: bytes, extra_keys: Sequence[bytes]
    ) -> None:
        block_bytes = self._block_size * tokens.itemsize
        hashed_bytes = (self._block_size + self._lookahead) * tokens.itemsize
        data = tokens[len(hashes) * self._block_size :].tobytes()
        digest = hashes[-1] if hashes else hashlib.sha256(b"salt" + salt).digest()
        for start in range(0, len(data) - hashed_bytes + 1, block_bytes):
            extra_key = extra_keys[len(hashes)] if len(hashes) < len(extra_keys) else b""
            block = data[start : start + hashed_bytes]
            digest = hashlib.sha256(digest + block + extra_key).digest()
            hashes.append(digest)


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
