"""Multi-adapter LoRA in two kernels, as in Punica: shrink (`A @ x`), and expand (`y + B @ shrunk`).

Tokens are not sorted by adapter. A tile of 16 consecutive tokens takes one pass for each distinct
adapter in it, with the other tokens masked. In a small batch, each pass has a program of its own.
Shrink uses split-K, and expand sums its partial results.

Tile sizes and splits depend only on the layer, so a token's result is the same in any batch.
`Adapters` in `lora_reference.py` describes the tensors, and the parts of a merged layer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch

BLOCK_M = tl.constexpr(16)  # tokens
BLOCK_R = tl.constexpr(16)  # of the rank
BLOCK_N = tl.constexpr(128)  # output features
NUM_THREADS = tl.constexpr(128)  # Triton's default of four warps
_MAX_SPLIT_K = 8
_MAX_TOKENS_FOR_PARALLEL_PASSES = 256
"""In larger batches most tiles lie within one prompt and need one pass, so more programs idle."""


def adapt(x: Tensor, y: Tensor, adapters: Adapters, output: Tensor) -> None:
    num_adapter_slots, num_parts, max_rank, K = adapters.down.shape
    num_tokens = len(x)
    is_embedding = x.ndim == 1
    block_k = 512 // y.itemsize
    split_k = 1 if is_embedding else min(_MAX_SPLIT_K, cdiv(K, block_k))
    shrunk = y.new_empty((num_tokens, split_k, num_parts * max_rank), dtype=torch.float32)

    programs_per_tile = 1
    if num_tokens <= _MAX_TOKENS_FOR_PARALLEL_PASSES:
        programs_per_tile = min(num_adapter_slots, BLOCK_M.value)
    num_m_programs = cdiv(num_tokens, BLOCK_M.value) * programs_per_tile
    num_rank_tiles = cdiv(max_rank, BLOCK_R.value)
    num_n_tiles = sum(cdiv(size, BLOCK_N.value) for size in adapters.sizes)

    common_arguments = {
        "shrunk_ptr": shrunk,
        "ranks_ptr": adapters.ranks,
        "token_slots_ptr": adapters.owners,
        "adapter_slots_ptr": adapters.chosen,
        "num_tokens": num_tokens,
        "programs_per_tile": programs_per_tile,
        "NUM_PARTS": num_parts,
        "MAX_RANK": max_rank,
        "SPLIT_K": split_k,
        **pdl_options(),
    }
    _lora_shrink[(num_m_programs, num_parts * num_rank_tiles, split_k)](
        x_ptr=x,
        lora_a_ptr=adapters.down,
        x_stride=x.stride(0),
        K=K,
        BLOCK_K=block_k,
        K_PER_SPLIT=cdiv(K, split_k * block_k) * block_k,
        IS_EMBEDDING=is_embedding,
        **common_arguments,
    )
    _lora_expand[(num_m_programs, num_n_tiles)](
        y_ptr=y,
        out_ptr=output,
        lora_b_ptr=adapters.up,
        y_stride=y.stride(0),
        out_stride=output.stride(0),
        PART_OFFSETS=adapters.part_offsets,
        IN_PLACE=output is y,
        num_stages=1,
        **common_arguments,
    )


@triton.jit(do_not_specialize=["num_tokens", "programs_per_tile"])
def _lora_shrink(
    # Pointers
    x_ptr: tl.tensor,  # [num_tokens, K], or [num_tokens] token ids if IS_EMBEDDING
    lora_a_ptr: tl.tensor,  # [adapter slots, NUM_PARTS, MAX_RANK, K]
    shrunk_ptr: tl.tensor,  # [num_tokens, SPLIT_K, NUM_PARTS, MAX_RANK] float32, written
    ranks_ptr: tl.tensor,  # [adapter slots, NUM_PARTS]
    token_slots_ptr: tl.tensor,  # [num_tokens] each token's request slot, or -1 for padding
    adapter_slots_ptr: tl.tensor,  # [request slots] each request's adapter slot, or -1 for none
    # Scalars
    num_tokens: tl.tensor,
    programs_per_tile: tl.tensor,  # programs that share the passes of one token tile
    # Strides
    x_stride: tl.tensor,
    # Constants
    K: tl.constexpr,  # input features, or the vocabulary size if IS_EMBEDDING
    BLOCK_K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,  # a multiple of BLOCK_K
    IS_EMBEDDING: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program multiplies a token tile by BLOCK_R rows of one part's A, over one split of K.

    Grid: (token tiles * programs_per_tile, rank tiles * NUM_PARTS, SPLIT_K).
    """
    pdl_launch_dependents(USE_PDL)
    offs_m, adapter_slots, pass_ids = _plan_passes(
        token_slots_ptr, adapter_slots_ptr, num_tokens, programs_per_tile
    )
    part = tl.program_id(1) % NUM_PARTS
    r_start = tl.program_id(1) // NUM_PARTS * BLOCK_R
    split = tl.program_id(2)
    offs_r = r_start + tl.arange(0, BLOCK_R)[None, :]
    thread = tl.arange(0, NUM_THREADS)
    first_pass = tl.program_id(0) % programs_per_tile
    num_passes = tl.max(pass_ids) + 1
    for pass_id in range(first_pass, num_passes, programs_per_tile):
        slot = tl.max(tl.where(pass_ids == pass_id, adapter_slots, 0))
        mask_m = (pass_ids == pass_id)[:, None]
        rank = tl.load(ranks_ptr + slot * NUM_PARTS + part)
        if r_start < rank:
            a_ptr = lora_a_ptr + (slot * NUM_PARTS + part).to(tl.int64) * (MAX_RANK * K)
            if IS_EMBEDDING:  # A times a one-hot vector is a column of A
                pdl_wait(USE_PDL)
                token_ids = tl.load(x_ptr + offs_m * x_stride, mask=mask_m, other=0)
                column_ptrs = a_ptr + offs_r * K + token_ids
                acc = tl.load(column_ptrs, mask=mask_m & (offs_r < rank), other=0.0)
            else:
                # Prefetch A into L2 before waiting for `x`: each thread, one piece of one row.
                PIECE_SIZE: tl.constexpr = K_PER_SPLIT * BLOCK_R // NUM_THREADS
                piece_row = r_start + thread % BLOCK_R
                piece_start = split * K_PER_SPLIT + thread // BLOCK_R * PIECE_SIZE
                count = tl.where(piece_row < rank, tl.minimum(PIECE_SIZE, K - piece_start), 0)
                prefetch(a_ptr + piece_row * K + piece_start, count, USE_PDL)
                pdl_wait(USE_PDL)

                acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
                for k in range(0, K_PER_SPLIT, BLOCK_K):
                    offs_k = split * K_PER_SPLIT + k + tl.arange(0, BLOCK_K)
                    mask_k = offs_k < K
                    x_ptrs = x_ptr + offs_m * x_stride + offs_k[None, :]
                    x = tl.load(x_ptrs, mask=mask_m & mask_k[None, :], other=0.0)
                    a_ptrs = a_ptr + offs_r * K + offs_k[:, None]
                    a = tl.load(a_ptrs, mask=(offs_r < rank) & mask_k[:, None], other=0.0)
                    acc = tl.dot(x, a, acc, input_precision="ieee")
            shrunk_rows = (offs_m * SPLIT_K + split) * NUM_PARTS + part
            shrunk_ptrs = shrunk_ptr + (shrunk_rows * MAX_RANK + offs_r)
            tl.store(shrunk_ptrs, acc, mask=mask_m & (offs_r < rank))
    if tl.program_id(0) == 0:  # PDL needs some program to wait, even if no token has an adapter
        pdl_wait(USE_PDL)


@triton.jit(do_not_specialize=["num_tokens", "programs_per_tile"])
def _lora_expand(
    # Pointers. N is the output features of all parts.
    y_ptr: tl.tensor,  # [num_tokens, N] the base layer's result
    out_ptr: tl.tensor,  # [num_tokens, N] written
    lora_b_ptr: tl.tensor,  # [adapter slots, N, MAX_RANK]
    shrunk_ptr: tl.tensor,  # [num_tokens, SPLIT_K, NUM_PARTS, MAX_RANK] from `_lora_shrink`
    ranks_ptr: tl.tensor,  # [adapter slots, NUM_PARTS]
    token_slots_ptr: tl.tensor,  # [num_tokens] each token's request slot, or -1 for padding
    adapter_slots_ptr: tl.tensor,  # [request slots] each request's adapter slot, or -1 for none
    # Scalars
    num_tokens: tl.tensor,
    programs_per_tile: tl.tensor,  # programs that share the passes of one token tile
    # Strides
    y_stride: tl.tensor,
    out_stride: tl.tensor,
    # Constants
    PART_OFFSETS: tl.constexpr,  # each part's first output feature, and then N
    IN_PLACE: tl.constexpr,  # `out_ptr` is `y_ptr`
    NUM_PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program adds `B @ shrunk` to BLOCK_N outputs of one part, for a token tile.

    Grid: (token tiles * programs_per_tile, output tiles of all parts).
    """
    # Rank 0 adds nothing, but unless the update is in place `y` must still be copied.
    MIN_RANK: tl.constexpr = 1 if IN_PLACE else 0
    pdl_launch_dependents(USE_PDL)
    offs_m, adapter_slots, pass_ids = _plan_passes(
        token_slots_ptr, adapter_slots_ptr, num_tokens, programs_per_tile
    )
    part, offs_n, mask_n = _find_output_tile(PART_OFFSETS, NUM_PARTS)
    y_ptrs = y_ptr + offs_m * y_stride + offs_n[None, :]
    out_row_ptrs = out_ptr + offs_m * out_stride
    first_pass = tl.program_id(0) % programs_per_tile
    num_passes = tl.max(pass_ids) + 1
    for pass_id in range(first_pass, num_passes, programs_per_tile):
        slot = tl.max(tl.where(pass_ids == pass_id, adapter_slots, 0))
        mask_m = (pass_ids == pass_id)[:, None]
        rank = tl.load(ranks_ptr + slot * NUM_PARTS + part)
        if rank >= MIN_RANK:
            b_rows = slot.to(tl.int64) * PART_OFFSETS[NUM_PARTS] + offs_n
            b_row_ptrs = lora_b_ptr + b_rows * MAX_RANK
            prefetch(b_row_ptrs, tl.where(mask_n, rank, 0), USE_PDL)
            pdl_wait(USE_PDL)

            mask = mask_m & mask_n[None, :]
            acc = tl.load(y_ptrs, mask=mask, other=0.0).to(tl.float32)
            for r in range(0, rank, BLOCK_R):
                offs_r = r + tl.arange(0, BLOCK_R)
                shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
                mask_r = offs_r < rank
                for split in tl.static_range(SPLIT_K):
                    shrunk_rows = (offs_m * SPLIT_K + split) * NUM_PARTS + part
                    shrunk_ptrs = shrunk_ptr + (shrunk_rows * MAX_RANK + offs_r[None, :])
                    shrunk += tl.load(shrunk_ptrs, mask=mask_m & mask_r[None, :], other=0.0)
                # Masking by the constant MAX_RANK keeps the load vectorized. The stale values past
                # `rank` are zeroed afterwards.
                b_mask = mask_n[None, :] & (offs_r < MAX_RANK)[:, None]
                b = tl.load(b_row_ptrs[None, :] + offs_r[:, None], mask=b_mask, other=0.0)
                b = tl.where(mask_r[:, None], b, tl.zeros_like(b))
                acc = tl.dot(shrunk.to(b.dtype), b, acc, input_precision="ieee")
            tl.store(out_row_ptrs + offs_n[None, :], acc, mask=mask)
    if first_pass == 0:
        if not IN_PLACE:  # copy the tokens that have no adapter
            pdl_wait(USE_PDL)
            copy_mask = (pass_ids < 0)[:, None] & (offs_m < num_tokens) & mask_n[None, :]
            out_ptrs = out_row_ptrs + offs_n[None, :]
            tl.store(out_ptrs, tl.load(y_ptrs, mask=copy_mask), mask=copy_mask)
        elif tl.program_id(1) == 0:  # PDL needs some program to wait, even with nothing to add
            pdl_wait(USE_PDL)


@triton.jit
def _plan_passes(
    token_slots_ptr: tl.tensor,
    adapter_slots_ptr: tl.tensor,
    num_tokens: tl.tensor,
    programs_per_tile: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens [BLOCK_M, 1], and their adapter slots and passes, each [BLOCK_M].

    A token's pass is the number of distinct smaller adapter slots in the tile. A token without an
    adapter has slot -1 and pass -1.
    """
    index = tl.arange(0, BLOCK_M)
    offs_m = tl.program_id(0) // programs_per_tile * BLOCK_M + index
    token_slot_ptrs = token_slots_ptr + offs_m
    token_slots = tl.load(token_slot_ptrs, mask=offs_m < num_tokens, other=-1)
    adapter_slot_ptrs = adapter_slots_ptr + token_slots
    slots = tl.load(adapter_slot_ptrs, mask=token_slots >= 0, other=-1)
    # Count each adapter once, at the first token that uses it.
    first_user = tl.min(tl.where(slots[:, None] == slots[None, :], index[None, :], BLOCK_M), 1)
    is_first = (first_user == index) & (slots >= 0)
    num_smaller = tl.sum((is_first[None, :] & (slots[None, :] < slots[:, None])).to(tl.int32), 1)
    return offs_m.to(tl.int64)[:, None], slots, tl.where(slots >= 0, num_smaller, -1)


@triton.jit
def _find_output_tile(
    PART_OFFSETS: tl.constexpr, NUM_PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's part, its output features [BLOCK_N], and which of them are in the part.

    Tiles are numbered part after part, and none crosses a part's end.
    """
    tile = tl.program_id(1)  # counted from the start of part `i`; negative once past our part
    part = 0 * tile
    n_start = 0 * tile
    part_end = 0 * tile
    for i in tl.static_range(NUM_PARTS):
        part = tl.where(tile >= 0, i, part)
        n_start = tl.where(tile >= 0, PART_OFFSETS[i] + tile * BLOCK_N, n_start)
        part_end = tl.where(tile >= 0, PART_OFFSETS[i + 1], part_end)
        tile -= (PART_OFFSETS[i + 1] - PART_OFFSETS[i] + BLOCK_N - 1) // BLOCK_N
    offs_n = n_start + tl.arange(0, BLOCK_N)
    return part, offs_n, offs_n < part_end
