"""Drawing a token by the Gumbel-max trick, with noise that is a pure function of its key."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws

FAILED = -1
"""What a row draws if its logits hold NaN or +inf, or leave no token."""


def draw(
    logits: Tensor,
    draws: Draws,
    temperature: Tensor,
    seed: Tensor,
    cutoff: Tensor | None,
    sampled: Tensor,
    names: Tensor | None = None,
) -> None:
    """Write a token for each row of `logits` into `sampled`, among those at or above its `cutoff`.

    `temperature` [slots] and `seed` [slots, 2] go by slot. Temperature 0 takes the best token,
    and of equals the lowest id. `names` are the columns' ids, if they are only some of the tokens.
    """
    rows = (draws.slots >= 0).nonzero()[:, 0]
    slots, scores = draws.slots[rows], logits[rows].float()
    broken = ~(scores < torch.inf).all(1)
    if cutoff is not None:
        scores.masked_fill_(scores < cutoff[rows, None], -torch.inf)

    ids = torch.arange(logits.shape[1], device=logits.device).int() if names is None else names
    warm = temperature[slots] > 0
    if warm.any():
        heat = temperature[slots[warm], None]
        noise = gumbel_noise(seed[slots[warm]], draws.positions[rows[warm]], ids)
        # Shrinking one side, never growing the other, keeps extreme temperatures finite.
        scores[warm] = scores[warm] * (1 / heat.clamp(min=1)) + noise * heat.clamp(max=1)
    best, tokens = scores.max(1)
    sampled[rows] = torch.where(broken | (best == -torch.inf), FAILED, ids[tokens]).int()


def gumbel_noise(seed: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
    """[rows, ids] finite noise that depends only on seed, position and token id."""
    low, high = seed[:, :1], seed[:, 1:]
    inner_key = _mix(_mix(_mix(low + 0x3C6EF372) ^ positions[:, None]) + high)
    outer_key = _mix(_mix(_mix(high + 0x510E527F) + positions[:, None]) ^ low)
    fine = _mix(ids * 0x2545F491 + inner_key)
    coarse = _mix(fine ^ outer_key)
    # Winners come from draws near 0, where floats are dense: two words resolve them to 2^-62.
    uniform = ((coarse & 0x7FFFFFFF) + ((fine & 0x7FFFFFFF) + 0.5) * 2.0**-31) * 2.0**-31
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))


def _mix(word: Tensor) -> Tensor:
    """An avalanching bijection of 32-bit words."""
    word = (word ^ (word >> 16 & 0xFFFF)) * 0x21F0AAAD
    word = (word ^ (word >> 15 & 0x1FFFF)) * 0x735A2D97
    return word ^ (word >> 15 & 0x1FFFF)
