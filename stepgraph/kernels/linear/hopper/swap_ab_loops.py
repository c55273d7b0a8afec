"""The loops over K of `swap_ab_consumer.py` for weights that have scales in groups.

Each adds one tile's products to `acc` [BLOCK_N, BLOCK_M], and returns it with the next turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from stepgraph.kernels.linear.dequantize import SYMMETRIC_ZERO
from stepgraph.kernels.linear.hopper.dequantize import (
    dequantize_int4_chunk,
    dequantize_mxfp4_chunk,
    load_chunk,
    pack_groups,
    pack_mxfp4_groups,
)
from stepgraph.kernels.linear.hopper.group_scales import (
    allocate_scales,
    groups_at_once,
    load_scales,
    store_scales,
)
from stepgraph.kernels.linear.hopper.layer import Operands
from stepgraph.kernels.linear.mxfp4_bits import DEFERRED_SCALE
from stepgraph.kernels.ring_buffer import release, stage_and_phase, wait_until_full


@gluon.jit
def multiply_fp8_groups(
    ring: gl.tuple,
    x_tiles: gl.shared_memory_descriptor,
    turn: gl.tensor,
    acc: gl.tensor,
    weight_scale_ptrs: gl.tensor,  # [BLOCK_N] each row's first scale
    x_scale_ptrs: gl.tensor,  # [BLOCK_M] each token's
    LAYER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Both operands have a scale for each group of columns, whose sum is scaled by itself."""
    GROUP_SIZE: gl.constexpr = LAYER.group_size
    BLOCK_N: gl.constexpr = acc.shape[0]
    BLOCK_M: gl.constexpr = acc.shape[1]
    GROUPS_PER_TURN: gl.constexpr = x_tiles.shape[2] // GROUP_SIZE
    GROUPS_PER_SPLIT: gl.constexpr = LAYER.num_scale_groups // LAYER.split_k
    AT_ONCE: gl.constexpr = groups_at_once(GROUPS_PER_SPLIT, 1, BLOCK_N + BLOCK_M)
    weight_table = allocate_scales(gl.float32, AT_ONCE, BLOCK_N)
    x_table = allocate_scales(gl.float32, AT_ONCE, BLOCK_M)
    for start in range(0, GROUPS_PER_SPLIT, AT_ONCE):
        first_group = gl.program_id(1) * GROUPS_PER_SPLIT + start
        weight_scales = load_scales(weight_scale_ptrs, first_group, AT_ONCE, LAYER.num_scale_groups)
        x_scales = load_scales(x_scale_ptrs, first_group, AT_ONCE, LAYER.num_scale_groups)
        store_scales(weight_table, weight_scales)
        store_scales(x_table, x_scales)
        for group in range(0, gl.minimum(AT_ONCE, GROUPS_PER_SPLIT - start), GROUPS_PER_TURN):
            weight_tile = wait_until_full(ring, turn)
            x_tile = x_tiles.index(stage_and_phase(ring, turn)[0])
            for i in gl.static_range(GROUPS_PER_TURN):
                weight = weight_tile.slice(i * GROUP_SIZE, GROUP_SIZE, dim=1)
                x = x_tile.slice(i * GROUP_SIZE, GROUP_SIZE, dim=1).permute((1, 0))
                sums = warpgroup_mma(weight, x, gl.zeros_like(acc), use_acc=False, is_async=True)
                per_row = weight_table.index(group + i).load(gl.SliceLayout(1, acc.type.layout))
                per_token = x_table.index(group + i).load(gl.SliceLayout(0, acc.type.layout))
                sums = warpgroup_mma_wait(0, [sums])
                if i == GROUPS_PER_TURN - 1:
                    release(ring, turn)
                acc += sums * per_token[None, :] * per_row[:, None]
            turn += 1
    return acc, turn


@gluon.jit
def multiply_4_bit(
    ring: gl.tuple,
    x_tiles: gl.shared_memory_descriptor,
    turn: gl.tensor,
    acc: gl.tensor,
    operands: Operands,
    channels: gl.tensor,  # [BLOCK_N] the tile's rows of the weight
    LAYER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A chunk is dequantized while the tensor cores multiply the one before."""
    BLOCK_N: gl.constexpr = acc.shape[0]
    BLOCK_K: gl.constexpr = x_tiles.shape[2]
    CHUNK_K: gl.constexpr = min(64, BLOCK_K // 2)  # two at least, to take turns in the registers
    DTYPE: gl.constexpr = x_tiles.dtype
    IS_MXFP4: gl.constexpr = LAYER.weight_format == "mxfp4"
    # An entry of the table has the scales of two MXFP4 groups, which count as one here.
    GROUP_SIZE: gl.constexpr = LAYER.group_size * (2 if IS_MXFP4 else 1)
    K_PER_SPLIT: gl.constexpr = LAYER.in_features // LAYER.split_k
    AT_ONCE: gl.constexpr = groups_at_once(K_PER_SPLIT, min(GROUP_SIZE, BLOCK_K), BLOCK_N)
    COLUMNS_AT_ONCE: gl.constexpr = AT_ONCE * min(GROUP_SIZE, BLOCK_K)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    table = allocate_scales(gl.uint32, AT_ONCE, BLOCK_N)
    for start in range(0, K_PER_SPLIT, COLUMNS_AT_ONCE):
        k_start = gl.program_id(1) * K_PER_SPLIT + start
        first_group = k_start // GROUP_SIZE
        store_scales(table, _load_table(operands, channels, first_group, AT_ONCE, LAYER, DTYPE))

        for k in range(0, gl.minimum(COLUMNS_AT_ONCE, K_PER_SPLIT - start), BLOCK_K):
            weight = wait_until_full(ring, turn)
            x_tile = x_tiles.index(stage_and_phase(ring, turn)[0]).slice(0, acc.shape[1])
            group = (k_start + k) // GROUP_SIZE - first_group
            chunks = ()
            for i in gl.static_range(BLOCK_K // CHUNK_K):
                chunk = load_chunk(weight, table, group, i, CHUNK_K, GROUP_SIZE, OPERAND)
                chunks += (chunk,)  # type: ignore[assignment]
            for i in gl.static_range(BLOCK_K // CHUNK_K):
                if IS_MXFP4:
                    w = dequantize_mxfp4_chunk(chunks[i][0], chunks[i][1], i)
                else:
                    w = dequantize_int4_chunk(chunks[i][0], chunks[i][1], DTYPE)
                x = x_tile.slice(i * CHUNK_K, CHUNK_K, dim=1)
                acc = warpgroup_mma(w, x.permute((1, 0)), acc, is_async=True)
                acc = warpgroup_mma_wait(1, [acc])  # for the previous chunk's
                if i == 0:
                    release(ring, turn - 1, k > 0)
            turn += 1
        acc = warpgroup_mma_wait(0, [acc])
        release(ring, turn - 1)
    if IS_MXFP4:
        acc *= DEFERRED_SCALE
    return acc, turn


@gluon.jit
def _load_table(
    operands: Operands,
    channels: gl.tensor,
    first_group: gl.tensor,
    AT_ONCE: gl.constexpr,
    LAYER: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """[BLOCK_N, AT_ONCE] entries for the table of `multiply_4_bit`."""
    NUM_GROUPS: gl.constexpr = LAYER.num_scale_groups
    offsets = channels * NUM_GROUPS
    scale_ptrs = operands.scales_ptr + offsets
    if LAYER.weight_format == "mxfp4":
        pair_ptrs = scale_ptrs.to(gl.pointer_type(gl.uint16), bitcast=True)
        return pack_mxfp4_groups(load_scales(pair_ptrs, first_group, AT_ONCE, NUM_GROUPS // 2))
    else:
        scales = load_scales(scale_ptrs, first_group, AT_ONCE, NUM_GROUPS)
        if LAYER.has_zeros:
            zeros = load_scales(operands.zeros_ptr + offsets, first_group, AT_ONCE, NUM_GROUPS)
        else:
            zeros = gl.to_tensor(SYMMETRIC_ZERO)
        return pack_groups(scales, zeros, DTYPE)
