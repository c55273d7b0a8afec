"""A tile's group scales in shared memory, as [groups, rows].

The loop over K needs new scales at every turn. Shared memory takes so much of the L1 cache that
each load of them from global memory would go to L2, which takes longer than a turn. So they are
copied for many turns at once.
"""

import triton.language as tl
from triton import cdiv, next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stepgraph.kernels.linear.hopper.output_tiles import OutputTile, first_weight_rows
from stepgraph.kernels.linear.hopper.store import row_major
from stepgraph.kernels.pdl import prefetch


@gluon.constexpr_function
def groups_at_once(num_columns: int, group_size: int, num_rows: int) -> int:
    """As many as `num_columns` have, within 16 KiB."""
    num_groups = next_power_of_2(cdiv(num_columns, group_size))
    return max(8, min(32, 4096 // next_power_of_2(num_rows), num_groups))


@gluon.jit
def allocate_scales(
    DTYPE: gl.constexpr, NUM_GROUPS: gl.constexpr, NUM_ROWS: gl.constexpr
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(DTYPE, [NUM_GROUPS, NUM_ROWS], LAYOUT)


@gluon.jit
def prefetch_scales(
    scales_ptr: gl.tensor, tile: OutputTile, LAYER: gl.constexpr, BLOCK_N: gl.constexpr
) -> None:
    """Bring the weight's scales for a tile into L2. Two threads ask for a half each."""
    if LAYER.num_scale_groups > 1:
        NUM_WARPS: gl.constexpr = gl.num_warps()
        NUM_ROWS: gl.constexpr = LAYER.out_features * (2 if LAYER.gated else 1)
        thread = gl.arange(0, 32 * NUM_WARPS, gl.BlockedLayout([1], [32], [NUM_WARPS], [0]))
        first_half, second_half = first_weight_rows(tile, LAYER.out_features, LAYER.gated, BLOCK_N)
        start = gl.where(thread == 0, first_half, second_half)
        num_rows = gl.minimum(BLOCK_N // 2, (tile.expert + 1) * NUM_ROWS - start)
        count = gl.where(thread < 2, num_rows * LAYER.num_scale_groups, 0)
        prefetch(scales_ptr + start * LAYER.num_scale_groups, count, True)


@gluon.jit
def load_scales(
    row_ptrs: gl.tensor,  # [rows] each row's first scale
    first_group: gl.tensor,
    NUM_GROUPS: gl.constexpr,
    GROUPS_PER_ROW: gl.constexpr,
) -> gl.tensor:
    """[rows, NUM_GROUPS], from global memory. They are 0 past a row's end."""
    LAYOUT: gl.constexpr = row_major(NUM_GROUPS, 4, gl.num_warps())
    row_ptrs = gl.convert_layout(row_ptrs, gl.SliceLayout(1, LAYOUT))
    groups = first_group + gl.arange(0, NUM_GROUPS, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(row_ptrs[:, None] + groups, groups < GROUPS_PER_ROW, 0)


@gluon.jit
def store_scales(table: gl.shared_memory_descriptor, scales: gl.tensor) -> None:
    """`scales` is [rows, groups]."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    tl.debug_barrier()
    table._reinterpret(table.dtype, table.shape, LAYOUT).store(scales.permute(1, 0))
    tl.debug_barrier()
