"""Two fields of a work item, which MLA decode leaves for its merge at the row's first token."""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.batch import Batch

_NUM_SPLITS = tl.constexpr(0)
_FIRST_PARTIAL = tl.constexpr(1)
_STRIDE = tl.constexpr(2)


def allocate_split_info(batch: Batch) -> Tensor:
    return batch.rows.new_empty((len(batch.positions), _STRIDE.value))


@triton.jit
def store_split_info(
    split_info_ptr: tl.tensor,
    first_token: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    first_partial: tl.tensor,
) -> None:
    info_ptr = split_info_ptr + first_token * _STRIDE
    tl.store(info_ptr + _NUM_SPLITS, num_splits, split == 0)
    tl.store(info_ptr + _FIRST_PARTIAL, first_partial, split == 0)


@triton.jit
def load_split_info(
    split_info_ptr: tl.tensor, first_token: tl.tensor, is_decode_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """num_splits and first_partial. Any other row has one split."""
    info_ptr = split_info_ptr + first_token * _STRIDE
    num_splits = tl.load(info_ptr + _NUM_SPLITS, is_decode_row, 1)
    return num_splits, tl.load(info_ptr + _FIRST_PARTIAL, is_decode_row, 0)
