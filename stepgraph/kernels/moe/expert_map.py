"""Load balancing on the device: mapping logical experts to physical ones, and counting them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait

_BLOCK = 128


def map_experts(topk_ids: Tensor, physical_ids: Tensor, load: Tensor) -> Tensor:
    mapped = torch.empty_like(topk_ids)
    _map_experts[(cdiv(topk_ids.numel(), _BLOCK),)](
        topk_ids_ptr=topk_ids,
        physical_ids_ptr=physical_ids,
        load_ptr=load,
        mapped_ptr=mapped,
        num_ids=topk_ids.numel(),
        TOP_K=topk_ids.shape[1],
        NUM_COLUMNS=physical_ids.shape[1],
        BLOCK=_BLOCK,
        **pdl_options(),
    )
    return mapped


@triton.jit(do_not_specialize=["num_ids"])
def _map_experts(
    # Pointers
    topk_ids_ptr: tl.tensor,  # [num_tokens, TOP_K] logical ids; -1 stands for no expert
    physical_ids_ptr: tl.tensor,  # [num_experts, NUM_COLUMNS] each expert's copies
    load_ptr: tl.tensor,  # [num_experts] int64, added to
    mapped_ptr: tl.tensor,  # [num_tokens, TOP_K] written
    # Scalars
    num_ids: tl.tensor,  # num_tokens * TOP_K
    # Constants
    TOP_K: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program maps and counts BLOCK of the tokens' ids. Grid: (blocks of ids,)."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < num_ids
    columns = offs // TOP_K % NUM_COLUMNS
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)

    experts = tl.load(topk_ids_ptr + offs, mask=mask, other=-1)
    is_chosen = experts >= 0
    mapped = tl.load(physical_ids_ptr + experts * NUM_COLUMNS + columns, mask=is_chosen, other=-1)
    tl.store(mapped_ptr + offs, mapped, mask=mask)
    tl.atomic_add(load_ptr + experts, is_chosen.to(tl.int64), mask=is_chosen, sem="relaxed")
