"""Expert parallelism: dispatch tokens to the ranks that hold experts, and combine the results.

Between data-parallel replicas, dispatch is an all-gather and combine a reduce-scatter, so every
token goes to every replica. Tensor-parallel ranks have the same tokens already, and the layer's
all-reduce sums their results.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.collectives import all_gather_rows, reduce_scatter_rows


class ExpertShard(NamedTuple):
    """The experts of one layer that this rank holds."""

    num_experts: int  # of the whole layer
    first_expert: int
    num_local_experts: int
    replica_ranks: list[int]  # the ranks that exchange tokens, one in each replica; or empty


class RoutedTokens(NamedTuple):
    """Tokens, with the experts that were chosen for each."""

    x: Tensor  # [num_tokens, hidden_size]
    topk_ids: Tensor  # [num_tokens, top_k] int32; -1 stands for no expert
    topk_weights: Tensor  # [num_tokens, top_k] float32


def dispatch(tokens: RoutedTokens, shard: ExpertShard) -> RoutedTokens:
    """The tokens of all replicas, with local expert ids. Another rank's expert becomes -1."""
    if shard.replica_ranks:
        tokens = _all_gather(tokens, shard.replica_ranks)
    global_ids = tokens.topk_ids
    end_expert = shard.first_expert + shard.num_local_experts
    is_remote = (global_ids < shard.first_expert) | (global_ids >= end_expert)
    local_ids = (global_ids - shard.first_expert).masked_fill(is_remote, -1)
    return tokens._replace(topk_ids=local_ids)


def combine(output: Tensor, shard: ExpertShard) -> Tensor:
    """Sum the replicas' results for the tokens of `dispatch`, and keep this replica's tokens."""
    if shard.replica_ranks:
        return reduce_scatter_rows(output, shard.replica_ranks)
    return output


def _all_gather(tokens: RoutedTokens, ranks: list[int]) -> RoutedTokens:
    """The three tensors travel side by side, as one message of 32-bit words."""
    words = [tensor.view(torch.int32) for tensor in tokens]
    message = all_gather_rows(torch.cat(words, 1), ranks)
    x, topk_ids, topk_weights = message.split([part.shape[1] for part in words], 1)
    return RoutedTokens(
        x=x.contiguous().view(tokens.x.dtype),
        topk_ids=topk_ids.contiguous().view(tokens.topk_ids.dtype),
        topk_weights=topk_weights.contiguous().view(tokens.topk_weights.dtype),
    )
