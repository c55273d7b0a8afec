"""Causal attention over the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.triton.decode_attention import attend_decodes
from stepgraph.kernels.triton.prefill_attention import attend_prefills


def attend(query: Tensor, cache: Tensor, batch: Batch, scale: float, window: int) -> Tensor:
    output = query.new_empty(query.shape)
    attend_decodes(query, cache, batch, scale, window, output)
    if len(batch.prefill_work) > 1:
        attend_prefills(query, cache, batch, scale, window, output)
    return output


def write_cache(key: Tensor, value: Tensor, cache: Tensor, cache_slots: Tensor) -> None:
    tokens, kv_heads, head_size = key.shape
    _write_cache[(tokens,)](
        key, value, cache, cache_slots,
        key.stride(0), key.stride(1), value.stride(0), value.stride(1),
        KV_HEADS=kv_heads, BLOCK_SIZE=cache.shape[3], HEAD=head_size,
        PADDED_HEADS=triton.next_power_of_2(kv_heads), PADDED=triton.next_power_of_2(head_size),
    )  # fmt: skip


@triton.jit
def _write_cache(
    keys: tl.tensor, values: tl.tensor, cache: tl.tensor, cache_slots: tl.tensor,
    key_stride: tl.tensor, key_head_stride: tl.tensor,
    value_stride: tl.tensor, value_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """One program stores one token's keys and values."""
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(cache_slots + token).to(tl.int64)
    head, dim = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    real = (head < KV_HEADS) & (dim < HEAD)
    key = tl.load(keys + token * key_stride + head * key_head_stride + dim, real)
    value = tl.load(values + token * value_stride + head * value_head_stride + dim, real)
    if slot >= 0:
        block = cache + slot // BLOCK_SIZE * (2 * PLANE)
        cell = block + (head * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD + dim
        tl.store(cell, key, real)
        tl.store(cell + PLANE, value, real)
