"""What prefill and decode attention share: one online-softmax pass over a stretch of the cache."""

import triton
import triton.language as tl

LOG2_E = 1.4426950408889634


def padded_head_size(head_size: int) -> int:
    """`tl.dot` needs a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(head_size))


@triton.jit
def attend_stretch(
    query: tl.tensor, position: tl.tensor, total: tl.tensor, peak: tl.tensor, weight: tl.tensor,
    head_cache: tl.tensor, table: tl.tensor, begin: tl.tensor, end: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD: tl.constexpr, WINDOW: tl.constexpr,
    CAP: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold keys `begin` to `end` into each query's running `total`, `peak` score and `weight`.

    Scores are in base 2. Without `MASKED`, the stretch is whole tiles that every query sees.
    """
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD
    dim, query = tl.arange(0, query.shape[1]), for_cache(query, head_cache)
    for start in range(begin, end, KEYS):
        key_position = start + tl.arange(0, KEYS)
        if MASKED:
            block = tl.load(table + key_position // BLOCK_SIZE, key_position < end, 0)
        else:
            block = tl.load(table + key_position // BLOCK_SIZE)
        offset = block.to(tl.int64) * (2 * PLANE) + key_position % BLOCK_SIZE * HEAD
        address = head_cache + offset[:, None] + dim[None, :]
        if MASKED or query.shape[1] != HEAD:
            present = (key_position < end)[:, None] & (dim < HEAD)[None, :]
            key = tl.load(address, present, 0.0)
            value = tl.load(address + PLANE, present, 0.0)
        else:
            key = tl.load(address)
            value = tl.load(address + PLANE)

        score = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee") * scale
        score = capped(score, CAP)
        if MASKED:
            distance = position[:, None] - key_position[None, :]
            visible = (distance >= 0) & (key_position < end)[None, :]
            if WINDOW:
                visible &= distance < WINDOW
            score = tl.where(visible, score, float("-inf"))
        total, peak, weight = fold(score, value.to(query.dtype), total, peak, weight)
    return total, peak, weight


@triton.jit
def fold(
    score: tl.tensor, value: tl.tensor, total: tl.tensor, peak: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, tl.max(score, 1))
    share = tl.exp2(score - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    weight = weight * fade + tl.sum(share, 1)
    total = tl.dot(share.to(value.dtype), value, total * fade[:, None], input_precision="ieee")
    return total, new_peak, weight


@triton.jit
def capped(score: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        score = CAP * (2 * tl.sigmoid(score * (2 / CAP)) - 1)
    return score


@triton.jit
def block_of(
    owner: tl.tensor, position: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """-1 for padding."""
    cell = block_table + owner * table_stride + position // BLOCK_SIZE
    return tl.load(cell, owner >= 0, -1).to(tl.int64)


@triton.jit
def as_cached(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """The card's conversion to float8 clamps by itself."""
    return x.to(cache.dtype.element_ty)


@triton.jit
def for_cache(query: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """In the type that the cache will be read as. Float8 widens cheaply only to float16."""
    if cache.dtype.element_ty.primitive_bitwidth == 8 and query.dtype == tl.bfloat16:
        query = query.to(tl.float32).to(tl.float16)
    return query


@triton.jit
def nothing_seen(
    QUERIES: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running state before any key. A finite peak keeps fully masked tiles free of NaN."""
    return (
        tl.zeros((QUERIES, PADDED), tl.float32),
        tl.full((QUERIES,), -1e30, tl.float32),
        tl.zeros((QUERIES,), tl.float32),
    )
