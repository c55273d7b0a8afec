"""The PyTorch reference for an encoder's self-attention."""

import torch.nn.functional as F
from torch import Tensor


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, scale: float
) -> Tensor:
    """Encoder self-attention: a token sees its whole row, without a causal mask.

    The heads are [num_tokens, num_heads, head_dim]. `owners` holds each token's slot, and a row is
    a run of tokens with one slot.
    """
    output = query.new_zeros(query.shape)
    _, query_lens = owners.unique_consecutive(return_counts=True)
    first_token = 0
    for query_len in query_lens.tolist():
        tokens = slice(first_token, first_token + query_len)
        output[tokens] = _attend(query[tokens], key[tokens], value[tokens], scale)
        first_token += query_len
    return output


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, scale=scale)[0].transpose(0, 1)
