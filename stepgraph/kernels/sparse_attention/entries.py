"""Finding an entry in a `PagedEntries` cache, and storing one for each token."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention.online_softmax import to_cache_dtype
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.sparse_attention.calls import PagedEntries, Tokens


def paging_arguments(entries: PagedEntries, tokens: Tokens) -> dict[str, Any]:
    """What every kernel takes to find its token's entries."""
    block_table = entries.block_table
    return {
        "positions_ptr": tokens.positions,
        "token_slots_ptr": tokens.slots,
        "block_table_ptr": block_table,
        "block_table_stride": 0 if block_table is None else block_table.stride(0),
        "BLOCK_SIZE": entries.block_size,
        "RATIO": entries.ratio,
    }


def store_entries(x: Tensor, entries: PagedEntries, tokens: Tokens) -> None:
    num_tokens, entry_dim = x.shape
    _store_entries[(num_tokens,)](
        x_ptr=x,
        x_stride=x.stride(0),
        cache_ptr=entries.cache,
        ENTRY_DIM=entry_dim,
        BLOCK_D=next_power_of_2(entry_dim),
        **paging_arguments(entries, tokens),
        **pdl_options(),
    )


@triton.jit
def entry_address(
    blocks_ptr: tl.tensor,  # [max_blocks] the sequence's entry in the block table
    index: tl.tensor,  # of the entries, in their sequence
    mask: tl.tensor,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    RATIO: tl.constexpr,  # tokens for each entry
) -> tl.tensor:
    ENTRIES_PER_BLOCK: tl.constexpr = (BLOCK_SIZE + RATIO - 1) // RATIO
    last_position = index * RATIO + (RATIO - 1)
    block = tl.load(blocks_ptr + last_position // BLOCK_SIZE, mask, 0)
    return block * ENTRIES_PER_BLOCK + last_position % BLOCK_SIZE // RATIO


@triton.jit
def _store_entries(
    x_ptr: tl.tensor,  # [num_tokens, ENTRY_DIM]
    x_stride: tl.tensor,
    cache_ptr: tl.tensor,  # [addresses, ENTRY_DIM]
    # See `paging_arguments`
    positions_ptr: tl.tensor,
    token_slots_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    # Constants
    ENTRY_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,  # ENTRY_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program stores one token's entry. Grid: (tokens,)."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(token_slots_ptr + token)
    blocks_ptr = block_table_ptr + slot * block_table_stride
    position = tl.load(positions_ptr + token)
    address = entry_address(blocks_ptr, position, slot >= 0, BLOCK_SIZE, RATIO).to(tl.int64)
    pdl_wait(USE_PDL)
    offs_d = tl.arange(0, BLOCK_D)
    mask = (offs_d < ENTRY_DIM) & (slot >= 0)
    x = tl.load(x_ptr + token * x_stride + offs_d, mask)
    tl.store(cache_ptr + address * ENTRY_DIM + offs_d, to_cache_dtype(x, cache_ptr), mask)
