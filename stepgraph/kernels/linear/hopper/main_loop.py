"""The loop over K for operands that need no work on the way: 16 bits, or FP8 without groups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from stepgraph.kernels.ring_buffer import release, stage_and_phase, wait_until_full
from stepgraph.kernels.warpgroups import WARPGROUP_M


@gluon.jit
def multiply(
    ring: gl.tuple,  # of the weight's tiles
    x_tiles: gl.shared_memory_descriptor,  # one for each of its stages
    turn: gl.tensor,
    acc: gl.tensor,
    LAYER: gl.constexpr,
    CONSUMER: gl.constexpr,  # see `start_multiplying`
) -> tuple[gl.tensor, gl.tensor]:
    """Add one tile's products to `acc`, and return it with the next turn. No scale is applied."""
    for k in range(0, LAYER.in_features // LAYER.split_k, x_tiles.shape[2]):
        acc = start_multiplying(ring, x_tiles, turn, acc, CONSUMER)
        acc = warpgroup_mma_wait(1, [acc])  # for the previous turn's
        release(ring, turn - 1, k > 0)
        turn += 1
    acc = warpgroup_mma_wait(0, [acc])
    release(ring, turn - 1)
    return acc, turn


@gluon.jit
def start_multiplying(
    ring: gl.tuple,
    x_tiles: gl.shared_memory_descriptor,
    turn: gl.tensor,
    acc: gl.tensor,
    CONSUMER: gl.constexpr,  # which half of the tokens; None for all, with the operands swapped
) -> gl.tensor:
    weight = wait_until_full(ring, turn)
    x = x_tiles.index(stage_and_phase(ring, turn)[0])
    if CONSUMER is None:
        return warpgroup_mma(weight, x.permute((1, 0)), acc, is_async=True)
    else:
        x_half = x.slice(CONSUMER * WARPGROUP_M, WARPGROUP_M)
        return warpgroup_mma(x_half, weight.permute((1, 0)), acc, is_async=True)
