"""Multi-head latent attention: all heads' keys and values come from one vector a token.

Only that vector is cached. Its expansion into keys is folded into the queries, and its expansion
into values is applied after the weighted sum.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.attention.paged_reference import attend, rotate, write_entries
from stepgraph.kernels.batch import Batch, Scoring


class Latent(NamedTuple):
    gain: Tensor  # [rank] of the RMS norm before the cache
    eps: float
    table: Tensor  # [positions, rotated size] cosines, then sines
    interleaved: bool  # whether a rotated pair is two neighbours, or one element of each half
    expansion: Tensor  # [heads * (plain key size + value size), rank]

    def by_head(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """The expansion into keys and into values, each [heads, size, rank]."""
        _, heads, size = query.shape
        weight, plain = self.expansion.unflatten(0, (heads, -1)), size - self.table.shape[1]
        return weight[:, :plain], weight[:, plain:]


def attend_latents(
    query: Tensor, compressed: Tensor, latent: Latent, cache: Tensor, batch: Batch, scale: float
) -> Tensor:
    """Store `compressed` [tokens, rank + rotated size], then attend.

    `query` is [tokens, heads, plain + rotated size], and the result [tokens, heads, value size].
    """

    def turned(heads: Tensor) -> Tensor:
        if latent.interleaved:
            heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], -1)
        return rotate(heads, latent.table, batch.positions)

    to_keys, to_values = latent.by_head(query)
    _, plain, rank = to_keys.shape
    normed = F.rms_norm(compressed[:, None, :rank], (rank,), latent.gain, latent.eps)
    entries = torch.cat([normed, turned(compressed[:, None, rank:])], -1)
    write_entries(entries[:, None], cache, batch)
    absorbed = torch.einsum("thk,hkr->thr", query[..., :plain], to_keys)
    query = torch.cat([absorbed, turned(query[..., plain:])], -1)
    mixed = attend(query, cache, batch, Scoring(scale))[..., :rank]
    return torch.einsum("thr,hvr->thv", mixed, to_values).contiguous()
