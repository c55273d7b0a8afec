"""The PyTorch reference for an encoder's self-attention."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class EncoderMask(NamedTuple):
    """What changes an encoder's attention scores. An offset is a key's position minus a query's."""

    window: int = 0  # if not 0, a query sees the keys whose offset is at most this, either way
    # [num_heads, 2 * distance + 1] Added to the scores, by offset from -distance to distance.
    # Keys that are further away get the first or the last value.
    relative_bias: Tensor | None = None
    is_attended: Tensor | None = None  # [num_tokens] bool, False for a key that no query sees

    @property
    def has_effect(self) -> bool:
        return bool(self.window) or self.relative_bias is not None or self.is_attended is not None


NO_MASK = EncoderMask()


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, scale: float
) -> Tensor:
    """Encoder self-attention: a token sees its whole row, without a causal mask.

    The heads are [num_tokens, num_heads, head_dim]. `owners` holds each token's slot, and a row is
    a run of tokens with one slot.
    """
    output = query.new_zeros(query.shape)
    for row in _rows(owners):
        output[row] = _attend(query[row], key[row], value[row], scale)
    return output


def attend_within_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    owners: Tensor,
    scale: float,
    mask: EncoderMask,
) -> Tensor:
    """`attend_within` with a window, a bias or hidden keys. A query that sees no key gets zeros."""
    output = query.new_zeros(query.shape)
    for row in _rows(owners):
        indices = torch.arange(row.stop - row.start, device=query.device)
        offsets = indices - indices[:, None]
        bias = query.new_zeros(offsets.shape)
        if mask.relative_bias is not None:
            distance = mask.relative_bias.shape[1] // 2
            bias = mask.relative_bias[None, :, offsets.clamp(-distance, distance) + distance]
        if mask.window:
            bias = bias.masked_fill(offsets.abs() > mask.window, -torch.inf)
        if mask.is_attended is not None:
            bias = bias.masked_fill(~mask.is_attended[row], -torch.inf)
        output[row] = _attend(query[row], key[row], value[row], scale, bias)
    return output


def _rows(owners: Tensor) -> Iterator[slice]:
    _, query_lens = owners.unique_consecutive(return_counts=True)
    first_token = 0
    for query_len in query_lens.tolist():
        yield slice(first_token, first_token + query_len)
        first_token += query_len


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None = None
) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)[0].transpose(0, 1)
