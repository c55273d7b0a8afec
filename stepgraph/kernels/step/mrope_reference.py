"""The PyTorch reference for M-RoPE: each token's three positions, and their cosines and sines.

A token has a position in time, in height and in width, and each of RoPE's frequencies takes one of
them. The three are equal for text. An image's tokens share the first, and count its rows and
columns in the others. The text after it goes on from the image's position plus its longer side.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.batch import Batch

TIME, HEIGHT, WIDTH = range(3)


class ImageGrid(NamedTuple):
    """One image of a sequence. A slot's row of `images` is their number, and then these fields."""

    first_token: int  # its index in the sequence
    position: int  # of its first token, on all three axes
    num_rows: int  # in tokens
    num_columns: int


GRID_FIELDS = len(ImageGrid._fields)


def prepare_mrope(
    batch: Batch, images: Tensor, table: Tensor, axes: Tensor, cos_sin: Tensor
) -> None:
    """Fill a row of `cos_sin` for each token of the step.

    `images` is [slots, 1 + max_images * 4], `table` is RoPE's [positions, rotary_dim], and `axes`
    is [rotary_dim / 2]: the axis of each frequency.
    """
    index = batch.positions[:, None]
    slots = batch.owners.clamp(min=0)
    num_images = torch.where(batch.owners >= 0, images[slots, 0], 0)[:, None]
    grids = images[:, 1:].unflatten(1, (-1, GRID_FIELDS))
    is_listed = torch.arange(grids.shape[1], device=images.device) < num_images
    num_begun = (is_listed & (grids[slots, :, 0] <= index)).sum(1)
    # Before the first image, a token is as if after an empty one at the start.
    last_begun = torch.where(num_begun[:, None] > 0, grids[slots, num_begun - 1], 0)
    first_token, position, num_rows, num_columns = last_begun.split(1, dim=1)

    offset = index - first_token
    in_text = num_rows.maximum(num_columns) + offset - num_rows * num_columns
    row = offset // num_columns.clamp(min=1)
    column = offset - row * num_columns
    in_image = row * (axes == HEIGHT) + column * (axes == WIDTH)
    positions = position + torch.where(offset < num_rows * num_columns, in_image, in_text)
    cos_sin[: len(index)] = table.gather(0, positions.repeat(1, 2).long())
