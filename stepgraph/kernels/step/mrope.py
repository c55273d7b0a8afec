"""M-RoPE's cosines and sines for a step's tokens. `mrope_reference.py` defines the operation."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.step import mrope_reference as reference

_HEIGHT = tl.constexpr(reference.HEIGHT)
_WIDTH = tl.constexpr(reference.WIDTH)
_GRID_STRIDE = tl.constexpr(reference.GRID_FIELDS)
_FIRST_TOKEN = tl.constexpr(reference.ImageGrid._fields.index("first_token"))
_POSITION = tl.constexpr(reference.ImageGrid._fields.index("position"))
_NUM_ROWS = tl.constexpr(reference.ImageGrid._fields.index("num_rows"))
_NUM_COLUMNS = tl.constexpr(reference.ImageGrid._fields.index("num_columns"))


def prepare_mrope(
    batch: Batch, images: Tensor, table: Tensor, axes: Tensor, cos_sin: Tensor
) -> None:
    rotary_dim = table.shape[1]
    _prepare_mrope[(len(batch.positions),)](
        positions_ptr=batch.positions,
        token_slots_ptr=batch.owners,
        images_ptr=images,
        table_ptr=table,
        axes_ptr=axes,
        cos_sin_ptr=cos_sin,
        images_stride=images.stride(0),
        ROTARY_DIM=rotary_dim,
        BLOCK_D=next_power_of_2(rotary_dim),
        num_warps=1,
    )


@triton.jit
def _prepare_mrope(
    # Pointers
    positions_ptr: tl.tensor,  # [num_tokens] each token's index in its sequence
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 for padding
    images_ptr: tl.tensor,  # [slots, 1 + max_images * 4] see `ImageGrid`
    table_ptr: tl.tensor,  # [positions, ROTARY_DIM] cosines, then sines
    axes_ptr: tl.tensor,  # [ROTARY_DIM / 2] the axis of each frequency
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROTARY_DIM] the result
    # Strides
    images_stride: tl.tensor,
    # Constants
    ROTARY_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,  # ROTARY_DIM, padded
) -> None:
    """One program finds one token's three positions, and gathers its cosines and sines.

    Grid: (tokens,).
    """
    token = tl.program_id(0)
    index = tl.load(positions_ptr + token)
    slot = tl.load(token_slots_ptr + token)
    offs_d = tl.arange(0, BLOCK_D)
    axis = tl.load(axes_ptr + offs_d % (ROTARY_DIM // 2))
    grids_ptr = images_ptr + slot * images_stride + 1

    # Bisect for the number of images that begin at or before the token.
    high = tl.load(grids_ptr - 1, slot >= 0, 0)
    num_begun = high * 0
    while num_begun < high:
        middle = (num_begun + high) // 2
        has_begun = tl.load(grids_ptr + middle * _GRID_STRIDE + _FIRST_TOKEN) <= index
        num_begun = tl.where(has_begun, middle + 1, num_begun)
        high = tl.where(has_begun, high, middle)

    # Before the first image, a token is as if after an empty one at the start.
    grid_ptr = grids_ptr + (num_begun - 1) * _GRID_STRIDE
    offset = index - tl.load(grid_ptr + _FIRST_TOKEN, num_begun > 0, 0)
    position = tl.load(grid_ptr + _POSITION, num_begun > 0, 0)
    num_rows = tl.load(grid_ptr + _NUM_ROWS, num_begun > 0, 0)
    num_columns = tl.load(grid_ptr + _NUM_COLUMNS, num_begun > 0, 0)

    in_text = tl.maximum(num_rows, num_columns) + offset - num_rows * num_columns
    row = offset // tl.maximum(num_columns, 1)
    column = offset - row * num_columns
    in_image = tl.where(axis == _HEIGHT, row, 0) + tl.where(axis == _WIDTH, column, 0)
    positions = position + tl.where(offset < num_rows * num_columns, in_image, in_text)
    cos_sin = tl.load(table_ptr + positions * ROTARY_DIM + offs_d, offs_d < ROTARY_DIM)
    tl.store(cos_sin_ptr + token * ROTARY_DIM + offs_d, cos_sin, offs_d < ROTARY_DIM)
