"""The PyTorch reference for multi-head latent attention (MLA), as in DeepSeek-V2.

All heads' keys and values are up-projections of one small KV latent `c` for each token:

    key[head] = concat(W_UK[head] @ c, k_rope)        value[head] = W_UV[head] @ c

Only `c` and the RoPE key `k_rope`, which the heads share, are cached. *Weight absorption* avoids
ever expanding them. W_UK is multiplied into the part of each query that has no RoPE ("nope"), the
queries attend over the cache entries directly, and W_UV is applied after the weighted sum. The
reference always does that. The kernels expand keys and values for long prefill rows.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.attention.paged_reference import attend, rotate, write_entries
from stepgraph.kernels.batch import Batch, ScoreParams


class MLAParams(NamedTuple):
    """The weights and settings of one MLA layer's attention. `latent_dim` is its kv_lora_rank."""

    gain: Tensor  # [latent_dim] the weight of the RMS norm on the latent (kv_a_layernorm)
    eps: float
    table: Tensor  # [positions, rope_dim] RoPE's cosines, then sines
    interleaved: bool  # whether RoPE pairs neighbouring elements, or one of each half
    expansion: Tensor  # [num_heads * (nope_dim + v_head_dim), latent_dim] W_UK and W_UV (kv_b_proj)

    def up_projections(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """W_UK [num_heads, nope_dim, latent_dim] and W_UV [num_heads, v_head_dim, latent_dim]."""
        _, num_heads, head_dim = query.shape
        nope_dim = head_dim - self.table.shape[1]
        weight = self.expansion.unflatten(0, (num_heads, -1))
        return weight[:, :nope_dim], weight[:, nope_dim:]


def attend_latents(
    query: Tensor, compressed: Tensor, latent: MLAParams, cache: Tensor, batch: Batch, scale: float
) -> Tensor:
    """MLA: store each token's latent and RoPE key, then attend.

    `compressed` is [num_tokens, latent_dim + rope_dim], and `query` is [num_tokens, num_heads,
    nope_dim + rope_dim]. The result is [num_tokens, num_heads, v_head_dim].
    """
    _, w_uv = latent.up_projections(query)
    absorbed_query = store_and_absorb(query, compressed, latent, cache, batch)
    latent_output = attend(absorbed_query, cache, batch, ScoreParams(scale))[..., : w_uv.shape[2]]
    return torch.einsum("thr,hvr->thv", latent_output, w_uv).contiguous()


def store_and_absorb(
    query: Tensor, compressed: Tensor, latent: MLAParams, cache: Tensor, batch: Batch
) -> Tensor:
    """Store the cache entries. Returns queries for them, [num_tokens, num_heads, entry size]."""

    def rope(heads: Tensor) -> Tensor:
        if latent.interleaved:
            heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], -1)
        return rotate(heads, latent.table, batch.positions)

    w_uk, _ = latent.up_projections(query)
    _, nope_dim, latent_dim = w_uk.shape
    normed = F.rms_norm(compressed[:, None, :latent_dim], (latent_dim,), latent.gain, latent.eps)
    entries = torch.cat([normed, rope(compressed[:, None, latent_dim:])], -1)
    write_entries(entries[:, None], cache, batch)

    q_latent = torch.einsum("thk,hkr->thr", query[..., :nope_dim], w_uk)
    return torch.cat([q_latent, rope(query[..., nope_dim:])], -1)
