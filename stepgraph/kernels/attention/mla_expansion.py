"""Choosing the MLA prefill rows whose keys and values are expanded, and expanding them.

At DeepSeek's sizes, a query and a key cost 2,176 FLOPs for each head in the absorbed form, and 640
in the expanded form. Expanding the key costs 262,144, so it pays for a row of many queries.
Absorbing a query costs as much, so it also pays for a row with few cached tokens.

The contexts of those rows are *packed*: laid end to end, each from a multiple of `_ALIGNMENT`. The
scratch buffer holds one range of the packed tokens, and a layer makes one *pass* for each range.
The host cannot know lengths inside a CUDA graph, so it fixes the number of passes from the step's
shape, and a kernel chooses the rows. Those that do not fit stay in the absorbed form.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import tiles
from stepgraph.kernels.attention.online_softmax import padded_head_dim
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.host_math import cdiv, round_up
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.step.fields import ROW_QUERY_LEN, ROW_SEQ_LEN, ROW_SLOT, ROW_STRIDE

MIN_QUERY_LEN = 128
"""A row with this many tokens in the step is expanded. A quarter will do if it is mostly new."""
TOKENS_PER_PASS = 512
"""A step gets at most one pass for this many of its tokens, so that empty passes cost it little."""
MAX_SCRATCH_BYTES = 256 * 2**20
"""For expanded keys and values. That is 32,768 tokens of 16 heads, in 16 bits."""

_ALIGNMENT = tl.constexpr(128)
"""A multiple of every tile of keys, so that no tile holds two rows' contexts."""
_BLOCK_ROWS = tl.constexpr(256)
"""Rows that a program reads at once."""
_EXPAND_PROGRAMS = 528
"""About four for each SM. They loop over tiles, so that an empty pass launches few."""


@dataclass(frozen=True)
class ExpansionPlan:
    """Which of a step's rows are expanded, and where their contexts are among the packed tokens."""

    scratch_tokens: int  # packed tokens that one pass expands
    num_passes: int
    context_starts: Tensor  # [slots] a row's first packed token, or -1 if it is not expanded
    context_ends: Tensor  # [num_rows] the running sum of the long rows' aligned lengths
    packed_len: Tensor  # [1] where the last expanded row ends
    work_counters: Tensor  # [num_passes] zeros, for attention's programs to take work from


def plan_expansion(expansion: Tensor, cache: Tensor, batch: Batch) -> ExpansionPlan | None:
    """None if the step is too small to gain. `expansion` is the weight of `MLAParams`."""
    num_tokens = len(batch.positions)
    if batch.is_decode_step or num_tokens < TOKENS_PER_PASS:
        return None
    num_rows = len(batch.rows)
    num_slots, max_blocks = batch.block_table.shape
    alignment = _ALIGNMENT.value
    max_context = round_up(max_blocks * cache.shape[3], alignment)
    max_packed_len = min(num_rows, num_tokens // MIN_QUERY_LEN) * max_context
    bytes_per_token = len(expansion) * expansion.itemsize
    max_scratch_tokens = max(1, MAX_SCRATCH_BYTES // bytes_per_token // alignment) * alignment
    scratch_tokens = min(max_packed_len, max_scratch_tokens)
    # Room for the last chunk of the longest prompt, and for new prompts in the rest of the step.
    target_len = min(max_packed_len, max_context + num_tokens)
    num_passes = min(cdiv(target_len, scratch_tokens), num_tokens // TOKENS_PER_PASS)
    plan = ExpansionPlan(
        scratch_tokens=scratch_tokens,
        num_passes=num_passes,
        context_starts=batch.rows.new_empty(num_slots),
        context_ends=batch.rows.new_empty(num_rows),
        packed_len=batch.rows.new_empty(1),
        work_counters=batch.rows.new_empty(num_passes),
    )
    _mla_plan_expansion[(1,)](
        rows_ptr=batch.rows,
        context_starts_ptr=plan.context_starts,
        context_ends_ptr=plan.context_ends,
        packed_len_ptr=plan.packed_len,
        work_counters_ptr=plan.work_counters,
        num_rows=num_rows,
        num_passes=num_passes,
        capacity=num_passes * scratch_tokens,
        MIN_QUERY_LEN=MIN_QUERY_LEN,
        **pdl_options(),
    )
    return plan


def expand_latents(
    expansion: Tensor,
    cache: Tensor,
    batch: Batch,
    plan: ExpansionPlan,
    pass_start: int,
    kv: Tensor,
    k_rope: Tensor,
) -> None:
    """Fill the scratch buffers `kv` and `k_rope` with the packed tokens from `pass_start` on."""
    n, latent_dim = expansion.shape
    rope_dim = k_rope.shape[1]
    config = tiles.for_mla_expansion(expansion.itemsize)
    num_n_tiles = cdiv(n, config.block_n)
    _mla_expand[(num_n_tiles, max(1, _EXPAND_PROGRAMS // num_n_tiles))](
        cache_ptr=cache,
        block_table_ptr=batch.block_table,
        w_ptr=expansion,
        rows_ptr=batch.rows,
        context_starts_ptr=plan.context_starts,
        context_ends_ptr=plan.context_ends,
        packed_len_ptr=plan.packed_len,
        kv_ptr=kv,
        k_rope_ptr=k_rope,
        num_rows=len(batch.rows),
        pass_start=pass_start,
        pass_end=pass_start + plan.scratch_tokens,
        block_table_stride=batch.block_table.stride(0),
        w_n_stride=expansion.stride(0),
        w_k_stride=expansion.stride(1),
        N=n,
        LATENT_DIM=latent_dim,
        ROPE_DIM=rope_dim,
        BLOCK_SIZE=cache.shape[3],
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        BLOCK_ROPE=padded_head_dim(rope_dim),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )


@triton.jit(do_not_specialize=["num_rows", "num_passes"])
def _mla_plan_expansion(
    # The step
    rows_ptr: tl.tensor,  # [num_rows, 4] slot, first_token, query_len, seq_len; padding is zeros
    # Results: see `ExpansionPlan`
    context_starts_ptr: tl.tensor,  # [slots] written only at the slots of the step's rows
    context_ends_ptr: tl.tensor,  # [num_rows]
    packed_len_ptr: tl.tensor,  # [1]
    work_counters_ptr: tl.tensor,  # [num_passes]
    # Scalars
    num_rows: tl.tensor,
    num_passes: tl.tensor,
    capacity: tl.tensor,  # packed tokens in all the passes
    # Constants
    MIN_QUERY_LEN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The one program packs the long rows' contexts in order, up to the first that overflows."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    running_sum = 0
    packed_len = 0
    for first_row in range(0, num_rows, _BLOCK_ROWS):
        row = first_row + tl.arange(0, _BLOCK_ROWS)
        row_ptrs = rows_ptr + row * ROW_STRIDE
        slot = tl.load(row_ptrs + ROW_SLOT, row < num_rows, 0)
        query_len = tl.load(row_ptrs + ROW_QUERY_LEN, row < num_rows, 0)
        seq_len = tl.load(row_ptrs + ROW_SEQ_LEN, row < num_rows, 0)
        is_long = query_len >= tl.where(seq_len <= 2 * query_len, MIN_QUERY_LEN // 4, MIN_QUERY_LEN)
        # A context that could never fit takes no room from the rows after it.
        is_long &= seq_len <= capacity
        aligned_len = tl.where(is_long, tl.cdiv(seq_len, _ALIGNMENT) * _ALIGNMENT, 0)
        end = running_sum + tl.cumsum(aligned_len, 0)
        is_expanded = is_long & (end <= capacity)
        start = tl.where(is_expanded, end - aligned_len, -1)
        tl.store(context_starts_ptr + slot, start, query_len > 0)
        tl.store(context_ends_ptr + row, end, row < num_rows)
        running_sum += tl.sum(aligned_len)
        packed_len += tl.sum(tl.where(is_expanded, aligned_len, 0))
    tl.store(packed_len_ptr, packed_len)
    for index in range(num_passes):
        tl.store(work_counters_ptr + index, 0)


@triton.jit(do_not_specialize=["num_rows"])
def _mla_expand(
    # Cache and weight
    cache_ptr: tl.tensor,  # [num_blocks, 1, 1, BLOCK_SIZE, LATENT_DIM + ROPE_DIM]
    block_table_ptr: tl.tensor,  # [slots, max_blocks]
    w_ptr: tl.tensor,  # [N, LATENT_DIM] each head's W_UK, then its W_UV
    # The step, and its `ExpansionPlan`
    rows_ptr: tl.tensor,  # [num_rows, 4] slot, first_token, query_len, seq_len
    context_starts_ptr: tl.tensor,  # [slots]
    context_ends_ptr: tl.tensor,  # [num_rows]
    packed_len_ptr: tl.tensor,  # [1]
    # Results
    kv_ptr: tl.tensor,  # [scratch_tokens, N] each head's key without RoPE, then its value
    k_rope_ptr: tl.tensor,  # [scratch_tokens, ROPE_DIM]
    # Scalars
    num_rows: tl.tensor,
    pass_start: tl.tensor,  # the pass covers the packed tokens [pass_start, pass_end)
    pass_end: tl.tensor,
    # Strides
    block_table_stride: tl.tensor,
    w_n_stride: tl.tensor,
    w_k_stride: tl.tensor,
    # Constants
    N: tl.constexpr,  # num_heads * (nope_dim + v_head_dim)
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # tokens in a cache block
    BLOCK_M: tl.constexpr,  # tokens in a tile
    BLOCK_N: tl.constexpr,  # output channels in a tile
    BLOCK_K: tl.constexpr,  # elements of the latent in a tile
    BLOCK_ROPE: tl.constexpr,  # ROPE_DIM, padded
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes BLOCK_N channels of keys and values, for every n-th tile of tokens.

    Grid: (output channel tiles, n). The first channel tile's programs also copy the RoPE keys.
    The tokens that pad a context get zeros, so attention can load whole tiles without a mask.
    """
    tl.static_assert(_ALIGNMENT % BLOCK_M == 0)
    ENTRY_DIM: tl.constexpr = LATENT_DIM + ROPE_DIM
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    offs_m = tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offs_rope = tl.arange(0, BLOCK_ROPE)[None, :]
    first = pass_start + tl.program_id(1) * BLOCK_M
    end = tl.minimum(pass_end, tl.load(packed_len_ptr))
    for start_m in range(first, end, tl.num_programs(1) * BLOCK_M):
        row_ptr = rows_ptr + _find_row(context_ends_ptr, num_rows, start_m) * ROW_STRIDE
        slot = tl.load(row_ptr + ROW_SLOT)
        positions = start_m - tl.load(context_starts_ptr + slot) + offs_m
        mask_m = positions < tl.load(row_ptr + ROW_SEQ_LEN)
        blocks_ptr = block_table_ptr + slot * block_table_stride
        block = tl.load(blocks_ptr + positions // BLOCK_SIZE, mask_m, 0).to(tl.int64)
        # Multiplied out, because Triton overestimates the alignment of (a + b) * ENTRY_DIM.
        entry_offsets = block * (BLOCK_SIZE * ENTRY_DIM) + positions % BLOCK_SIZE * ENTRY_DIM
        entry_ptrs = cache_ptr + entry_offsets[:, None]

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start_k in range(0, LATENT_DIM, BLOCK_K):
            offs_k = start_k + tl.arange(0, BLOCK_K)
            mask_k = offs_k < LATENT_DIM
            latent = tl.load(entry_ptrs + offs_k[None, :], mask_m[:, None] & mask_k[None, :], 0.0)
            w_ptrs = w_ptr + offs_n * w_n_stride + offs_k[:, None] * w_k_stride
            w = tl.load(w_ptrs, mask_k[:, None] & (offs_n < N), 0.0)
            acc = tl.dot(latent.to(w.dtype), w, acc, input_precision="ieee")

        scratch_index = (start_m - pass_start + offs_m)[:, None]
        tl.store(kv_ptr + scratch_index * N + offs_n, acc, offs_n < N)
        if tl.program_id(0) == 0:
            mask_rope = offs_rope < ROPE_DIM
            k_rope = tl.load(entry_ptrs + LATENT_DIM + offs_rope, mask_m[:, None] & mask_rope, 0.0)
            k_rope = k_rope.to(k_rope_ptr.dtype.element_ty)
            tl.store(k_rope_ptr + scratch_index * ROPE_DIM + offs_rope, k_rope, mask_rope)


@triton.jit
def _find_row(
    context_ends_ptr: tl.tensor, num_rows: tl.tensor, packed_token: tl.tensor
) -> tl.tensor:
    """The row whose context holds a packed token: the count of rows that end at or before it."""
    count = 0
    for first_row in range(0, num_rows, _BLOCK_ROWS):
        row = first_row + tl.arange(0, _BLOCK_ROWS)
        end = tl.load(context_ends_ptr + row, row < num_rows, packed_token + 1)
        count += tl.sum((end <= packed_token).to(tl.int32))
    return count
