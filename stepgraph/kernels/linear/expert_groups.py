"""The rows of a grouped GEMM: the (token, chosen expert) pairs of `moe/grouped_gemm.py`."""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.host_math import cdiv


class ExpertGroups(NamedTuple):
    """The pairs that were routed to each expert."""

    counts: Tensor  # [num_experts]
    pair_ids: Tensor  # [num_experts, num_tokens] in token order; valid up to the expert's count
    top_k: int

    @property
    def num_pairs(self) -> int:
        return self.pair_ids.shape[1] * self.top_k

    def max_m_tiles(self, block_m: int) -> int:
        """The most tiles of pairs that any routing needs."""
        num_experts, num_tokens = self.pair_ids.shape
        return min(
            self.num_pairs,  # a tile has at least one pair
            self.num_pairs // block_m + num_experts,  # an expert has at most one partial tile
            num_experts * cdiv(num_tokens, block_m),  # and each token at most once
        )
