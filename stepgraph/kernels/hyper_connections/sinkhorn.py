"""Sinkhorn's iteration on a small matrix for each token, as a device function.

A matrix is a tuple of its elements by rows, each a vector over tokens. So a thread holds a whole
matrix, and the many sums, each of which waits for the one before, need no other thread.
"""

import triton
import triton.language as tl

from stepgraph.kernels.gpu import INTERPRETED


@triton.jit
def store_sinkhorn(
    out_ptrs: tl.tensor,  # [BLOCK_M] the first of each token's SIZE * SIZE results
    mask_m: tl.tensor,  # [BLOCK_M]
    logits: tl.tuple,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    NUM_ITERS: tl.constexpr,
) -> None:
    matrix = _normalize(_softmax_of_rows(logits, eps, SIZE), eps, SIZE, BY_ROWS=False)
    for _ in range(NUM_ITERS - 1):
        matrix = _normalize(matrix, eps, SIZE, BY_ROWS=True)
        matrix = _normalize(matrix, eps, SIZE, BY_ROWS=False)
    for index in tl.static_range(SIZE * SIZE):
        tl.store(out_ptrs + index, matrix[index], mask_m)


@triton.jit
def _softmax_of_rows(logits: tl.tuple, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """With `eps` added to every element."""
    matrix: tl.tuple = ()
    for row in tl.static_range(SIZE):
        row_max = logits[row * SIZE]
        for column in tl.static_range(1, SIZE):
            row_max = tl.maximum(row_max, logits[row * SIZE + column])
        row_sum = tl.zeros_like(row_max)
        for column in tl.static_range(SIZE):
            row_sum += tl.exp(logits[row * SIZE + column] - row_max)
        for column in tl.static_range(SIZE):
            matrix += (tl.exp(logits[row * SIZE + column] - row_max) / row_sum + eps,)
    return matrix


@triton.jit
def _normalize(
    matrix: tl.tuple, eps: tl.tensor, SIZE: tl.constexpr, BY_ROWS: tl.constexpr
) -> tl.tuple:
    """Divide each row, or each column, by its sum plus `eps`."""
    factors: tl.tuple = ()
    for line in tl.static_range(SIZE):
        total = eps
        for other in tl.static_range(SIZE):
            total += matrix[line * SIZE + other if BY_ROWS else other * SIZE + line]
        factors += (_fast_reciprocal(total),)
    normalized: tl.tuple = ()
    for index in tl.static_range(SIZE * SIZE):
        normalized += (matrix[index] * factors[index // SIZE if BY_ROWS else index % SIZE],)
    return normalized


@triton.jit
def _fast_reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction, within one unit in the last place. A division also rescales its operands."""
    if INTERPRETED:
        return 1.0 / x
    return tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
    )
