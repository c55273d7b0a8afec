"""The PyTorch reference for an encoder's self-attention with relative positions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend_relative(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position_scores: Tensor,
    rows: Tensor,
    max_len: int,
    scale: float,
) -> Tensor:
    """A token sees its whole row, which has at most `max_len` tokens.

    The heads are [num_tokens, num_heads, head_dim]. `position_scores` is [num_heads, num_tokens,
    at least 2 * max_len - 1]. Before the scale, query i's score for key j gains its entry
    `max_len - 1 + j - i`.
    """
    output = query.new_zeros(query.shape)
    for _, first_token, length, _ in rows.tolist():
        tokens = slice(first_token, first_token + length)
        positions = torch.arange(length, device=query.device)
        columns = max_len - 1 + positions[None, :] - positions[:, None]
        bias = position_scores[:, tokens].take_along_dim(columns[None], 2) * scale
        q, k, v = (x[None, tokens].transpose(1, 2) for x in (query, key, value))
        attended = F.scaled_dot_product_attention(q, k, v, bias[None], scale=scale)
        output[tokens] = attended[0].transpose(0, 1)
    return output
