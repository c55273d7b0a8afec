"""Storing a tile of results, perhaps quantized, as `store_result` does for Triton's kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels.linear.quantize import dynamic_scale, first_scale_ptrs, reciprocal, round_to


@gluon.jit
def store_tile(
    out_ptr: gl.tensor,  # [rows, out_stride]; quantized activations if it is of 8 bits
    static_scale_ptr: gl.tensor,  # [1], read only for those with a static scale
    y: gl.tensor,  # [BLOCK_M, width] float32, in any layout
    rows: gl.tensor,  # [BLOCK_M] -1 for none. Its parent layout is the one for storing
    start_n: gl.tensor,
    LAYER: gl.constexpr,
) -> None:
    """The layer's `quant_group` is the tile's width, or 0 for a static scale."""
    N: gl.constexpr = LAYER.out_features
    DTYPE: gl.constexpr = out_ptr.dtype.element_ty
    LAYOUT: gl.constexpr = rows.type.layout.parent
    row_ptrs = out_ptr + rows.to(gl.int64) * LAYER.out_stride
    if DTYPE.primitive_bitwidth == 8:
        scale_ptrs = first_scale_ptrs(row_ptrs, N)
        if LAYER.quant_group:
            scales = dynamic_scale(gl.max(gl.abs(y), 1), DTYPE)
            y = round_to(y * reciprocal(scales)[:, None], DTYPE)
            scales = gl.convert_layout(scales, rows.type.layout)
            mask = (rows >= 0) & (start_n < N)
            gl.store(scale_ptrs + start_n // LAYER.quant_group, scales, mask)
        else:
            scale = gl.load(static_scale_ptr)
            y = round_to(y * reciprocal(scale), DTYPE)
            gl.store(scale_ptrs, scale, (rows >= 0) & (start_n == 0))
    offs_n = start_n + gl.arange(0, y.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    y = gl.convert_layout(y.to(DTYPE), LAYOUT)
    gl.store(row_ptrs[:, None] + offs_n, y, (rows >= 0)[:, None] & (offs_n < N))


@gluon.constexpr_function
def row_major(num_columns: int, per_thread: int, num_warps: int) -> gl.BlockedLayout:
    """For global memory: each thread takes adjacent columns, and up to eight threads a row."""
    threads = min(8, num_columns // per_thread)
    return gl.BlockedLayout([1, per_thread], [32 // threads, threads], [num_warps, 1], [1, 0])
