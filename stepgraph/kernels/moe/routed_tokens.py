"""What an all-to-all sends, and how it finds the ranks that a token goes to."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class RoutedTokens(NamedTuple):
    """Tokens, with the experts that were chosen for each."""

    x: Tensor  # [num_tokens, hidden_size]
    topk_ids: Tensor  # [num_tokens, top_k] int32; -1 stands for no expert
    topk_weights: Tensor  # [num_tokens, top_k] float32


class PeerExperts(NamedTuple):
    """Peer p holds `num_local` experts of a layer, from `first + p * stride` on."""

    first: int
    stride: int  # above `num_local` if other tensor shards' experts lie between
    num_local: int


class AllToAll(Protocol):
    """Dispatch and combine among peers. All must call them together, with as many tokens.

    `half` is 1 for the second half of a split step, whose exchange overlaps the first's, or else 0.
    """

    def dispatch(self, tokens: RoutedTokens, experts: PeerExperts, half: int) -> RoutedTokens:
        """A row for each token of each peer, in their order, with this rank's local expert ids.

        A token that has no expert here is not sent: its ids are all -1, and its `x` is garbage.
        """

    def combine(
        self,
        results: Tensor,
        received_ids: Tensor,
        topk_ids: Tensor,
        experts: PeerExperts,
        half: int,
    ) -> Tensor:
        """Send back the rows that `dispatch` filled, and sum those for this rank's tokens.

        `received_ids` is from `dispatch`'s result, and `topk_ids` from its argument. The sum is in
        float32, in the order of the peers.
        """

    def close(self) -> None: ...


def local_ids(topk_ids: Tensor, first: int, count: int) -> Tensor:
    """The ids among the `count` experts from `first` on. Any other expert becomes -1."""
    return torch.where((topk_ids >= first) & (topk_ids < first + count), topk_ids - first, -1)
