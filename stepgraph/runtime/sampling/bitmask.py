"""Token bitmasks, in the layout that llguidance writes and `mask_tokens` reads."""

import numpy as np

from stepgraph.kernels.host_math import cdiv


def token_bitmask(token_ids: list[int] | np.ndarray, vocab_size: int) -> np.ndarray:
    """[ceil(vocab_size / 32)] int32. A token is bit `id % 32` of word `id // 32`."""
    flags = np.zeros(32 * cdiv(vocab_size, 32), bool)
    flags[token_ids] = True
    return np.packbits(flags, bitorder="little").view(np.int32)
