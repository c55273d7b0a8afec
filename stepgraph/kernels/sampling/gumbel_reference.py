"""PyTorch reference for Gumbel-max sampling: argmax(logits / temperature + Gumbel noise).

The noise is a hash of (seed, position, token id), so sampling has no generator state.
"""

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows

FAILED = -1
"""What a row samples if its logits hold NaN or +inf, or are all -inf."""


def draw(
    logits: Tensor,
    draws: SampleRows,
    temperature: Tensor,
    seed: Tensor,
    cutoff: Tensor | None,
    sampled: Tensor,
    names: Tensor | None = None,
) -> None:
    """Sample a token for each row of `logits` [rows, vocab] into `sampled` [rows].

    - `temperature` [slots]: 0 is greedy, and ties then go to the lowest token id.
    - `seed` [slots, 2]: the low and the high word.
    - `cutoff` [rows]: logits below it are never sampled.
    - `names` [vocab]: the token id of each column, if the logits cover only some tokens.
    """
    rows = (draws.slots >= 0).nonzero()[:, 0]
    slots = draws.slots[rows]
    row_logits = logits[rows].float()
    has_nan_or_inf = ~(row_logits < torch.inf).all(1)
    if cutoff is not None:
        row_logits.masked_fill_(row_logits < cutoff[rows, None], -torch.inf)

    token_ids = names
    if token_ids is None:
        token_ids = torch.arange(logits.shape[1], device=logits.device).int()
    is_random = temperature[slots] > 0
    if is_random.any():
        row_temperature = temperature[slots[is_random], None]
        noise = gumbel_noise(seed[slots[is_random]], draws.positions[rows[is_random]], token_ids)
        # Same argmax as logits / T + noise. Only scaling down keeps an extreme T finite.
        logit_scale = 1 / row_temperature.clamp(min=1)
        noise_scale = row_temperature.clamp(max=1)
        row_logits[is_random] = row_logits[is_random] * logit_scale + noise * noise_scale
    row_max, columns = row_logits.max(1)
    failed = has_nan_or_inf | (row_max == -torch.inf)
    sampled[rows] = torch.where(failed, FAILED, token_ids[columns]).int()


def gumbel_noise(seed: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """Finite noise [rows, tokens] from `seed` [rows, 2], `positions` [rows] and `token_ids`."""
    seed_low = seed[:, :1]
    seed_high = seed[:, 1:]
    inner_key = _hash32(_hash32(_hash32(seed_low + 0x3C6EF372) ^ positions[:, None]) + seed_high)
    outer_key = _hash32(_hash32(_hash32(seed_high + 0x510E527F) + positions[:, None]) ^ seed_low)
    low_bits = _hash32(token_ids * 0x2545F491 + inner_key)
    high_bits = _hash32(low_bits ^ outer_key)
    # The largest noise comes from values near 0, where floats are dense. Two words resolve 2^-62.
    fraction = ((low_bits & 0x7FFFFFFF) + 0.5) * 2.0**-31
    uniform = ((high_bits & 0x7FFFFFFF) + fraction) * 2.0**-31
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))


def _hash32(word: Tensor) -> Tensor:
    """An avalanching bijection of 32-bit words. The masks make int32's shifts unsigned."""
    word = (word ^ (word >> 16 & 0xFFFF)) * 0x21F0AAAD
    word = (word ^ (word >> 15 & 0x1FFFF)) * 0x735A2D97
    return word ^ (word >> 15 & 0x1FFFF)
