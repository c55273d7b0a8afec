"""Rules that choose each attention kernel's tile sizes, warps and pipeline stages.

They were measured on an H100 or H200, most with `bench/tuning/tune.py`. `key_bytes` is the size of
one head's key: the padded head_dim times the size of an element.
"""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.gpu import architecture, has_large_shared_memory
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.tiles import NUM_SMS, GemmTiles


class DecodeTiles(NamedTuple):
    """The launch configuration of an attention kernel whose queries all fit in one tile."""

    block_n: int  # key positions
    num_warps: int
    num_stages: int
    prefetch_tokens: int = 128  # of each KV split. More would evict each other from the L2 cache
    preload: bool = False  # whether decode loads its first tile of keys before `pdl_wait`


class PrefillTiles(NamedTuple):
    """The launch configuration of an attention kernel that tiles its queries too."""

    block_m: int  # query positions
    block_n: int  # key positions
    num_warps: int
    num_stages: int


class MergeTiles(NamedTuple):
    """What one program of MLA's merge takes at once."""

    block_m: int  # queries
    block_d: int  # elements of the latent
    block_splits: int


def for_decode(num_rows: int, num_heads: int, cache: Tensor, key_bytes: int) -> DecodeTiles:
    num_kv_heads = cache.shape[2]
    is_wide = key_bytes == 512 and cache.itemsize == 2 and num_heads >= 4 * num_kv_heads
    if is_wide and num_rows <= 2 and has_large_shared_memory():
        return DecodeTiles(block_n=64, num_warps=8, num_stages=2, preload=True)
    if key_bytes == 1024 and cache.itemsize == 2 and has_large_shared_memory():
        return DecodeTiles(block_n=32, num_warps=4, num_stages=3)
    if key_bytes > 256 or cache.itemsize > 2 or not has_large_shared_memory():
        return _for_few_queries(num_rows, num_heads, key_bytes)
    # A program waits for several loads in a row before its first key. With many rows, programs of
    # one warp hide that, because six fit on an SM.
    if num_rows * num_kv_heads > 5 * NUM_SMS and num_heads <= 16 * num_kv_heads:
        block_n = 32 if key_bytes > 128 else 64
        return DecodeTiles(block_n, num_warps=1, num_stages=5, prefetch_tokens=0)
    if cache.itemsize == 1:
        if num_rows > 2 and key_bytes == 256:  # more warps share the conversion from FP8
            return DecodeTiles(block_n=128, num_warps=4, num_stages=7)
    elif num_rows <= 2 and (key_bytes == 128 or (key_bytes == 256 and num_heads <= 32)):
        return DecodeTiles(block_n=64, num_warps=4, num_stages=3, preload=True)
    return _for_few_queries(num_rows, num_heads, key_bytes)


def _for_few_queries(num_rows: int, num_heads: int, key_bytes: int) -> DecodeTiles:
    if key_bytes > 256:
        block_n = max(16, 16384 // key_bytes)
        return DecodeTiles(block_n=block_n, num_warps=4, num_stages=3 if key_bytes <= 1024 else 1)
    if num_rows > 2:
        return DecodeTiles(
            block_n=64, num_warps=2, num_stages=7 if has_large_shared_memory() else 3
        )
    # There is little to read. Small programs leave room on the SMs for the next kernel, which PDL
    # starts early, to load its weights.
    if key_bytes == 256 and num_heads <= 16:
        return DecodeTiles(block_n=64, num_warps=2, num_stages=3)
    return DecodeTiles(block_n=32, num_warps=1, num_stages=3)


def for_verify(num_rows: int, num_heads: int, block_m: int, key_bytes: int) -> DecodeTiles:
    """For a verify step. `block_m` is the queries in a program: its tokens times its heads."""
    if block_m <= 32 and key_bytes <= 256 and num_rows > 2:
        return _for_few_queries(num_rows, num_heads, key_bytes)
    if block_m <= 32 and key_bytes == 512 and has_large_shared_memory():
        return DecodeTiles(block_n=64, num_warps=4, num_stages=2)
    # Tuned up to 32 queries. More get more warps only because they need the registers.
    query_bytes = block_m * key_bytes
    return DecodeTiles(
        block_n=max(16, min(64, 16384 // key_bytes)),
        num_warps=4 if query_bytes <= 8192 else 8,
        num_stages=3 if query_bytes <= 16384 and key_bytes <= 1024 else 1,
    )


def needs_merge_kernel(batch: Batch, group_size: int, block_d: int) -> bool:
    """Whether `merge.py` merges decode's KV splits. `group_size` heads share a KV head."""
    # The fewer the rows, the more splits each has.
    if batch.is_decode_step and len(batch.rows) <= 8:
        return True
    return group_size > 8 or (group_size >= 4 and block_d >= 256)


def for_unsplit_attention(num_heads: int, key_bytes: int) -> DecodeTiles:
    """For kernels without KV splits: the tiles of a large decode batch, whatever the step."""
    return _for_few_queries(NUM_SMS, num_heads, key_bytes)


def for_prefill(key_bytes: int, itemsize: int) -> PrefillTiles:
    if key_bytes > 1024:
        return PrefillTiles(block_m=16, block_n=16, num_warps=4, num_stages=1)
    block_m = min(64, 32768 // key_bytes) if itemsize == 2 else 32
    block_n = min(block_m, 16384 // key_bytes)
    return PrefillTiles(block_m=block_m, block_n=block_n, num_warps=4, num_stages=3)


def for_patch_attention(head_dim: int) -> PrefillTiles:
    block_m = 128 if head_dim > 64 and architecture() == 90 else 64
    return PrefillTiles(block_m=block_m, block_n=64, num_warps=4, num_stages=3)


def for_relative_attention(key_bytes: int) -> PrefillTiles:
    if key_bytes > 320:
        return PrefillTiles(block_m=16, block_n=16, num_warps=4, num_stages=1)
    return PrefillTiles(block_m=64, block_n=32, num_warps=4, num_stages=3)


def for_hopper_prefill(block_d: int) -> PrefillTiles:
    """The warps are those of one warpgroup. The rings of keys and values take 128 KiB together."""
    block_n = 64 if block_d > 128 else 128
    return PrefillTiles(128, block_n, num_warps=4, num_stages=32768 // (block_n * block_d))


def for_mla_decode(num_rows: int, itemsize: int) -> DecodeTiles:
    if itemsize > 2:
        return DecodeTiles(block_n=16, num_warps=8, num_stages=1)
    if not has_large_shared_memory():
        return DecodeTiles(block_n=32, num_warps=4, num_stages=2)
    if num_rows <= 8:
        return DecodeTiles(block_n=64, num_warps=8, num_stages=3)
    return DecodeTiles(block_n=32, num_warps=4, num_stages=5)


def for_hopper_mla_decode(queries_per_row: int) -> PrefillTiles:
    """With 32 queries, two programs just fit in an SM's shared memory and registers."""
    block_m = 16 if queries_per_row <= 16 else 32
    return PrefillTiles(block_m, block_n=64, num_warps=4, num_stages=1)


def for_mla_merge(num_rows: int, num_heads: int, block_latent: int) -> MergeTiles:
    """The fewer the rows, the more KV splits each may have."""
    if num_rows > 32:
        block_m = 4 if num_rows * num_heads > 4096 and num_heads % 4 == 0 else 1
        block_splits = 8 if num_rows <= 64 and block_m == 1 else 4
        return MergeTiles(block_m, block_latent, block_splits)
    if num_rows > 8:
        return MergeTiles(block_m=1, block_d=block_latent, block_splits=16)
    return MergeTiles(block_m=1, block_d=min(block_latent, 128), block_splits=64)


def for_mla_projection(num_tokens: int, weight: Tensor) -> GemmTiles:
    """For an up-projection of each head, whose weight is [num_heads, N, K]."""
    num_heads, _, k = weight.shape
    num_queries = num_tokens * num_heads
    block_k = max(16, next_power_of_2(k))
    if num_queries <= 1024 or weight.itemsize > 2:  # all of K at once, so the weights load early
        weight_bytes = 2**15 if num_queries > 64 and weight.itemsize == 2 else 2**14
        block_n = min(128, max(16, weight_bytes // (block_k * weight.itemsize)))
        return GemmTiles(block_m=16, block_n=block_n, block_k=block_k, num_stages=1)
    if block_k <= 128:
        return GemmTiles(64, 64 if num_queries <= 4096 else 128, block_k, num_stages=1)
    if num_queries <= 4096:
        return GemmTiles(block_m=64, block_n=32, block_k=128, num_stages=3)
    return GemmTiles(block_m=64, block_n=128, block_k=64, num_stages=3)


def for_mla_prefill(itemsize: int) -> PrefillTiles:
    if itemsize > 2:
        return PrefillTiles(block_m=16, block_n=16, num_warps=8, num_stages=1)
    # The larger tile fits only on Hopper. Blackwell keeps the operands of `tl.dot` in shared memory
    # too, and overflows it.
    if architecture() == 90:
        return PrefillTiles(block_m=64, block_n=64, num_warps=8, num_stages=2)
    return PrefillTiles(block_m=32, block_n=32, num_warps=8, num_stages=2)


def for_mla_expansion(itemsize: int) -> GemmTiles:
    """For the GEMM that expands cached latents into keys and values."""
    if itemsize > 2:
        return GemmTiles(block_m=64, block_n=64, block_k=32, num_stages=2)
    # With four warps, two programs fit in the registers of one of Hopper's SMs.
    num_warps = 4 if architecture() == 90 else 8
    return GemmTiles(block_m=128, block_n=128, block_k=64, num_stages=3, num_warps=num_warps)


def for_mla_expanded_prefill(itemsize: int) -> PrefillTiles:
    if itemsize > 2:
        return PrefillTiles(block_m=32, block_n=32, num_warps=8, num_stages=1)
    if has_large_shared_memory():
        return PrefillTiles(block_m=128, block_n=64, num_warps=8, num_stages=3)
    return PrefillTiles(block_m=128, block_n=32, num_warps=8, num_stages=3)
