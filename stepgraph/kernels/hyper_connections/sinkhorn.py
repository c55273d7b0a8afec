"""Sinkhorn's iteration on a small matrix for each token, as a device function.

A matrix is a tuple of its elements by rows, each a vector over tokens. So a thread holds a whole
matrix, and the many sums, each of which waits for the one before, need no other thread.

The iteration only scales rows and columns. So the matrix stays as it is, beside a divisor for each
row and each column, which takes a third fewer instructions.
"""

import triton
import triton.language as tl

from stepgraph.kernels.gpu import INTERPRETED


@triton.jit
def sinkhorn(
    logits: tl.tuple, eps: tl.tensor, SIZE: tl.constexpr, NUM_ITERS: tl.constexpr
) -> tl.tuple:
    matrix = _softmax_of_rows(logits, eps, SIZE)
    ones: tl.tuple = ()
    for _ in tl.static_range(SIZE):
        ones += (tl.full(logits[0].shape, 1.0, tl.float32),)
    rows = ones
    columns = _next_divisors(matrix, ones, rows, eps, SIZE, OF_ROWS=False)
    for _iteration in range(NUM_ITERS - 1):
        rows = _next_divisors(matrix, rows, columns, eps, SIZE, OF_ROWS=True)
        columns = _next_divisors(matrix, columns, rows, eps, SIZE, OF_ROWS=False)
    result: tl.tuple = ()
    for index in tl.static_range(SIZE * SIZE):
        factor = _fast_reciprocal(rows[index // SIZE]) * _fast_reciprocal(columns[index % SIZE])
        result += (matrix[index] * factor,)
    return result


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
def _next_divisors(
    matrix: tl.tuple,
    divisors: tl.tuple,  # of the rows or of the columns, as OF_ROWS says
    others: tl.tuple,  # the divisors of the other dimension
    eps: tl.tensor,
    SIZE: tl.constexpr,
    OF_ROWS: tl.constexpr,
) -> tl.tuple:
    """Divide each row or column by its sum plus `eps`: its divisor is multiplied by that."""
    result: tl.tuple = ()
    for own in tl.static_range(SIZE):
        total = divisors[own] * eps
        for other in tl.static_range(SIZE):
            element = matrix[own * SIZE + other if OF_ROWS else other * SIZE + own]
            total += element * _fast_reciprocal(others[other])
        result += (total,)
    return result


@triton.jit
def _fast_reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction, within one unit in the last place. A division also rescales its operands."""
    if INTERPRETED:
        return 1.0 / x
    return tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
    )
