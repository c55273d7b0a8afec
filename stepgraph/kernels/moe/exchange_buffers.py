"""Where the all-to-all's buffers lie in a rank's peer memory. They lie alike on every rank."""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, round_up
from stepgraph.kernels.moe.routed_tokens import RoutedTokens

_ALIGNMENT = 512


class ExchangeLimits(NamedTuple):
    """The most that one replica dispatches in any layer."""

    max_tokens: int
    row_bytes: int  # of one token's hidden state
    top_k: int


class BufferLayout:
    """Four buffers: the inbox's rows, ids and weights, and the rows that come back.

    The second half of a split step starts in the middle of each.
    """

    def __init__(self, limits: ExchangeLimits, num_replicas: int) -> None:
        rows_per_half = num_replicas * cdiv(limits.max_tokens, 2)
        rows = 2 * round_up(rows_per_half * limits.row_bytes, _ALIGNMENT)
        routing = 2 * round_up(rows_per_half * limits.top_k * torch.int32.itemsize, _ALIGNMENT)
        self._sizes = [rows, routing, routing, rows]
        self.num_bytes = sum(self._sizes)

    def inbox(self, memory: Tensor, like: RoutedTokens, num_rows: int, half: int) -> RoutedTokens:
        x, ids, weights, _ = memory.split(self._sizes)
        return RoutedTokens(
            _rows(x, like.x, num_rows, half),
            _rows(ids, like.topk_ids, num_rows, half),
            _rows(weights, like.topk_weights, num_rows, half),
        )

    def returned(self, memory: Tensor, like: Tensor, half: int) -> Tensor:
        return _rows(memory.split(self._sizes)[-1], like, len(like), half)


def _rows(buffer: Tensor, like: Tensor, num_rows: int, half: int) -> Tensor:
    """Raises if they do not fit, so that no kernel writes past the buffer."""
    values = buffer[half * len(buffer) // 2 :].view(like.dtype)
    return values[: num_rows * like.shape[1]].view(num_rows, like.shape[1])
