"""A ring of tiles in shared memory, which one warpgroup fills and others read. For Gluon kernels.

A ring is a tuple: the tiles, and for each of them two mbarriers, *full* and *empty*. Both sides
count their *turns* from 0. Turn t uses stage t % num_stages, and each pass over the stages flips
the barriers' phase. Turns are unsigned, which makes that arithmetic cheap.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from stepgraph.kernels.warpgroups import WARPGROUP_THREADS


@gluon.constexpr_function
def tile_layout(bits: int, num_columns: int) -> gl.NVMMASharedLayout:
    """The widest swizzle that a row fills."""
    return gl.NVMMASharedLayout(min(128, bits * num_columns // 8), element_bitwidth=bits)


@gluon.jit
def allocate_ring(
    DTYPE: gl.constexpr,
    NUM_STAGES: gl.constexpr,
    NUM_ROWS: gl.constexpr,
    NUM_COLUMNS: gl.constexpr,
    NUM_READERS: gl.constexpr,  # warpgroups that read each tile
    NUM_ARRIVALS: gl.constexpr = WARPGROUP_THREADS,  # that fill a stage; `fill` has each thread's
) -> gl.tuple:
    LAYOUT: gl.constexpr = tile_layout(DTYPE.primitive_bitwidth, NUM_COLUMNS)
    tiles = gl.allocate_shared_memory(DTYPE, [NUM_STAGES, NUM_ROWS, NUM_COLUMNS], LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(NUM_STAGES):
        mbarrier.init(full.index(stage), NUM_ARRIVALS)
        mbarrier.init(empty.index(stage), NUM_READERS)
    return tiles, full, empty


@gluon.jit
def fill(ring: gl.tuple, turn: gl.tensor, pointers: gl.tensor, mask: gl.tensor) -> None:
    """Once the turn's stage is empty, start copying into it. What is masked becomes 0."""
    tile, full = wait_until_empty(ring, turn)
    start_copy(tile, full, pointers, mask)


@gluon.jit
def wait_until_empty(ring: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """Returns the turn's tile, and the barrier on which its copies must arrive."""
    tiles, full, empty = ring
    stage, phase = stage_and_phase(ring, turn)
    mbarrier.wait(empty.index(stage), phase ^ 1)  # in the first pass, this does not wait
    return tiles.index(stage), full.index(stage)


@gluon.jit
def start_copy(
    tile: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    pointers: gl.tensor,
    mask: gl.tensor,  # or None
) -> None:
    """With `cp.async`. Each thread arrives on `full` once its part has landed."""
    async_copy.async_copy_global_to_shared(tile, pointers, mask, cache_modifier=".cg")
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def wait_until_full(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Returns the turn's tile."""
    tiles, full, _ = ring
    stage, phase = stage_and_phase(ring, turn)
    mbarrier.wait(full.index(stage), phase)
    return tiles.index(stage)


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor, condition: gl.tensor = True) -> None:
    """This warpgroup has finished reading the turn's tile, if `condition` holds."""
    _, _, empty = ring
    stage, _phase = stage_and_phase(ring, turn)
    tl.debug_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(empty.index(stage), pred=condition)


@gluon.jit
def stage_and_phase(ring: gl.tuple, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    NUM_STAGES: gl.constexpr = ring[0].shape[0]
    return (turn % NUM_STAGES).to(gl.int32), (turn // NUM_STAGES % 2).to(gl.int32)
