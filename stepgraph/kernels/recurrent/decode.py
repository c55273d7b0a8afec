"""One decode or verify step of gated delta net or Mamba-2, with its convolution, in one kernel.

The state before the row's tokens is never formed. With the checkpoint S, and the ring's keys k_j
and updates u_j, its product with a vector x is

    decay(checkpoint to now) * S @ x + sum over j of decay(j to now) * (k_j @ x) * u_j

So a step reads the checkpoint once for all its tokens, and writes it only to fold the ring in.

Tiles have the state's rows along their first dimension, and tokens along their second.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from stepgraph.kernels.recurrent import tiles
from stepgraph.kernels.recurrent.calls import Conv, ScanParams, ScanState, StateWork
from stepgraph.kernels.recurrent.conv import conv_arguments
from stepgraph.kernels.recurrent.conv_steps import (
    copy_ring,
    finish_conv,
    l2_normalize,
    load_conv_weights,
    store_inputs,
    sum_earlier_taps,
)
from stepgraph.kernels.recurrent.fields import (
    NO_ENTRY,
    NUM_DECODE_ROWS,
    STATE_CHECKPOINT,
    STATE_ENTRY,
    STATE_FIRST_TOKEN,
    STATE_NEW_CHECKPOINT,
    STATE_POSITION,
    STATE_QUERY_LEN,
    STATE_SNAPSHOT,
    state_row_ptr,
)
from stepgraph.kernels.recurrent.grids import programs_for_decodes
from stepgraph.kernels.recurrent.linear_attention_reference import Heads
from stepgraph.kernels.recurrent.state_spec import max_unfolded
from stepgraph.kernels.recurrent.time_step import time_step

_COPIED_CHANNELS = tl.constexpr(256)


def linear_attention_decode(
    x: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    conv: Conv,
    params: ScanParams,
    heads: Heads,
    state: ScanState,
    work: StateWork,
    output: Tensor,
) -> None:
    """Write the decode rows' tokens of `output`."""
    query_len = work.decode_query_len(len(x))
    tiling = tiles.for_decode(heads, len(work.rows) - 1, query_len, x.itemsize)
    values_per_program = tiling.block_v * tiling.tiles_per_program
    programs_per_row = heads.num_value_heads * cdiv(heads.value_dim, values_per_program)
    ring_len = state.ring.shape[1]
    _linear_attention_decode[(programs_per_row, programs_for_decodes(work, programs_per_row))](
        dt_ptr=dt,
        beta_ptr=beta,
        A_log_ptr=params.A_log,
        dt_bias_ptr=params.dt_bias,
        D_ptr=params.D,
        checkpoints_ptr=state.checkpoints,
        ring_ptr=state.ring,
        log_decays_ptr=state.ring_floats,
        rows_ptr=work.rows,
        out_ptr=output,
        dt_min=params.dt_min,
        dt_max=params.dt_max,
        dt_stride=dt.stride(0),
        beta_stride=0 if beta is None else beta.stride(0),
        VALUE_DIM=heads.value_dim,
        VALUE_START=heads.value_start,
        RING_LEN=ring_len,
        QUERY_LEN=query_len,
        IS_DECODE_STEP=work.is_decode_step,
        BLOCK_T=next_power_of_2(query_len),
        BLOCK_R=next_power_of_2(max_unfolded(ring_len)),
        BLOCK_V=tiling.block_v,
        TILES_PER_PROGRAM=tiling.tiles_per_program,
        NUM_STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        num_stages=1,
        **tiles.head_constants(heads),
        **conv_arguments(x, conv),
        **pdl_options(),
    )


@triton.jit
def _linear_attention_decode(
    # New tokens
    x_ptr: tl.tensor,  # [num_tokens, NUM_CHANNELS] before the convolution
    dt_ptr: tl.tensor,  # [num_tokens, NUM_HEADS]
    beta_ptr: tl.tensor,  # like dt_ptr; None for Mamba-2
    # Weights
    weight_ptr: tl.tensor,  # [NUM_CHANNELS, KERNEL_SIZE]
    bias_ptr: tl.tensor,  # [NUM_CHANNELS], or None
    A_log_ptr: tl.tensor,  # [NUM_HEADS]
    dt_bias_ptr: tl.tensor,  # [NUM_HEADS]
    D_ptr: tl.tensor,  # [NUM_HEADS], or None
    # State, work list and result
    conv_ring_ptr: tl.tensor,  # [entries, CONV_RING_LEN, NUM_CHANNELS]
    checkpoints_ptr: tl.tensor,  # [entries, NUM_HEADS, VALUE_DIM, KEY_DIM]
    ring_ptr: tl.tensor,  # [entries, RING_LEN, all keys and then all updates]
    log_decays_ptr: tl.tensor,  # [entries, RING_LEN, NUM_HEADS]
    rows_ptr: tl.tensor,  # the row counts, then each `StateRow`
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, VALUE_DIM]
    # Scalars
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    # Strides
    x_stride: tl.tensor,
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    # Constants
    NUM_CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    CONV_RING_LEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_START: tl.constexpr,  # among the channels
    KEY_START: tl.constexpr,
    VALUE_START: tl.constexpr,
    RING_LEN: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    IS_DECODE_STEP: tl.constexpr,
    BLOCK_T: tl.constexpr,  # QUERY_LEN, padded
    BLOCK_R: tl.constexpr,  # at least the tokens that a checkpoint can be behind
    BLOCK_K: tl.constexpr,  # KEY_DIM, padded
    BLOCK_V: tl.constexpr,
    TILES_PER_PROGRAM: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program runs one row's tokens through a few tiles of BLOCK_V rows of one head's state.

    Grid: (heads * programs for a head, decode rows). In a mixed step, programs loop over rows.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    NUM_VALUES: tl.constexpr = TILES_PER_PROGRAM * BLOCK_V
    PROGRAMS_PER_HEAD: tl.constexpr = (VALUE_DIM + NUM_VALUES - 1) // NUM_VALUES
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KEY_HEADS
    CONV_ENTRY_SIZE: tl.constexpr = CONV_RING_LEN * NUM_CHANNELS
    STATE_SIZE: tl.constexpr = NUM_HEADS * VALUE_DIM * KEY_DIM
    RING_WIDTH: tl.constexpr = NUM_KEY_HEADS * KEY_DIM + NUM_HEADS * VALUE_DIM
    pdl_launch_dependents(USE_PDL)
    head = tl.program_id(0) // PROGRAMS_PER_HEAD
    first_value = tl.program_id(0) % PROGRAMS_PER_HEAD * NUM_VALUES
    # Several programs compute a key head. The first of them stores what the state keeps of it.
    owns_key = tl.program_id(0) % (GROUP_SIZE * PROGRAMS_PER_HEAD) == 0
    offs_t = tl.arange(0, BLOCK_T)
    offs_r = tl.arange(0, BLOCK_R)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    mask_k = offs_k < KEY_DIM
    key_columns = head // GROUP_SIZE * KEY_DIM + offs_k
    # One tile has each token's query and then its key, so that one product serves both.
    qk_t = tl.arange(0, 2 * BLOCK_T)[:, None] // 2
    is_key = tl.arange(0, 2 * BLOCK_T)[:, None] % 2 == 1
    qk_channels = tl.where(is_key, KEY_START, QUERY_START) + key_columns
    qk_weights = load_conv_weights(weight_ptr, bias_ptr, qk_channels, mask_k, KERNEL_SIZE)
    A_log = tl.load(A_log_ptr + head)
    dt_bias = tl.load(dt_bias_ptr + head)
    D = None if D_ptr is None else tl.load(D_ptr + head)

    row = tl.program_id(1)
    num_rows = tl.load(rows_ptr + NUM_DECODE_ROWS)
    has_work = row < num_rows
    while has_work:
        row_ptr = state_row_ptr(rows_ptr, row)
        entry = tl.load(row_ptr + STATE_ENTRY).to(tl.int64)
        first_token = tl.load(row_ptr + STATE_FIRST_TOKEN).to(tl.int64)
        query_len = tl.load(row_ptr + STATE_QUERY_LEN)
        position = tl.load(row_ptr + STATE_POSITION)
        old_checkpoint = tl.load(row_ptr + STATE_CHECKPOINT)
        checkpoint = tl.load(row_ptr + STATE_NEW_CHECKPOINT)
        # These point to the head's part of the entry.
        state_ptr = checkpoints_ptr + entry * STATE_SIZE + head * (VALUE_DIM * KEY_DIM)
        entry_ring_ptr = ring_ptr + entry * (RING_LEN * RING_WIDTH)
        updates_ptr = entry_ring_ptr + NUM_KEY_HEADS * KEY_DIM + head * VALUE_DIM
        decays_ptr = log_decays_ptr + entry * (RING_LEN * NUM_HEADS) + head
        ring = (entry_ring_ptr + key_columns, mask_k, decays_ptr, offs_r)
        conv_ptr = conv_ring_ptr + entry * CONV_ENTRY_SIZE

        if checkpoint > old_checkpoint:
            snapshot = tl.load(row_ptr + STATE_SNAPSHOT).to(tl.int64)
            _fold(
                state_ptr,
                state_ptr + (snapshot - entry) * STATE_SIZE,
                snapshot != NO_ENTRY,
                updates_ptr,
                _ring_offsets(offs_r, old_checkpoint, checkpoint, RING_LEN, RING_WIDTH),
                _read_ring(ring, old_checkpoint, checkpoint, RING_LEN, RING_WIDTH, NUM_HEADS),
                first_value,
                KEY_DIM,
                VALUE_DIM,
                BLOCK_V,
                TILES_PER_PROGRAM,
            )
            if snapshot != NO_ENTRY:
                snapshot_ptr = conv_ring_ptr + snapshot * CONV_ENTRY_SIZE
                _copy_own_channels(conv_ptr, snapshot_ptr, NUM_CHANNELS, CONV_RING_LEN)
            tl.debug_barrier()  # other threads read the new checkpoint below
        # The loads come before any use of them, so that their latencies overlap.
        ring_offs, mask_r = _ring_offsets(offs_r, checkpoint, position, RING_LEN, RING_WIDTH)
        tile_ptrs = (state_ptr + offs_k, updates_ptr + ring_offs, weight_ptr, bias_ptr, conv_ptr)
        tile_rest = (mask_k, mask_r, VALUE_START + head * VALUE_DIM, position, offs_t[None, :])
        if TILES_PER_PROGRAM == 1:
            loaded = _load_tile(
                tile_ptrs,
                tile_rest,
                first_value,
                KEY_DIM,
                VALUE_DIM,
                BLOCK_V,
                NUM_VALUES,
                NUM_CHANNELS,
                KERNEL_SIZE,
                CONV_RING_LEN,
            )
        qk = sum_earlier_taps(
            qk_weights, conv_ptr, position, qk_t, qk_channels, mask_k, NUM_CHANNELS, CONV_RING_LEN
        )
        ring_keys, ring_decays, checkpoint_decay = _read_ring(
            ring, checkpoint, position, RING_LEN, RING_WIDTH, NUM_HEADS
        )
        pdl_wait(USE_PDL)

        row_x_ptr = x_ptr + first_token * x_stride
        mask_t = offs_t < query_len
        tokens = first_token + offs_t
        dt = tl.load(dt_ptr + tokens * dt_stride + head, mask_t, 0.0).to(tl.float32)
        beta = None
        if beta_ptr is not None:
            beta = tl.load(beta_ptr + tokens * beta_stride + head, mask_t, 0.0)
            beta = tl.sigmoid(beta.to(tl.float32))
        qk_mask = (qk_t < query_len) & mask_k
        qk, qk_inputs = finish_conv(
            qk, qk_weights, row_x_ptr + qk_channels, x_stride, qk_t, qk_mask, QUERY_LEN, ACTIVATION
        )
        if TILES_PER_PROGRAM == 1:
            v, v_inputs = _convolve_values(
                loaded, row_x_ptr, x_stride, query_len, offs_t, QUERY_LEN, ACTIVATION
            )
        if beta_ptr is not None:
            qk = l2_normalize(qk) * tl.where(is_key, 1.0, KEY_DIM**-0.5)
        qk = qk.to(DTYPE)
        dt = tl.where(mask_t, time_step(dt + dt_bias, dt_min, dt_max), 0.0)
        log_decays = -tl.exp(A_log) * dt
        cumulative = log_decays if QUERY_LEN == 1 else tl.cumsum(log_decays, 0)
        from_start = tl.exp(cumulative)[None, :]
        ring_scores = tl.dot(ring_keys, tl.trans(qk), input_precision="ieee")
        ring_scores = (ring_scores * ring_decays[:, None]).to(DTYPE)
        own_scores = _own_scores(qk, cumulative)
        new_offs = (position + offs_t)[None, :] % RING_LEN * RING_WIDTH

        for tile in tl.range(TILES_PER_PROGRAM, num_stages=NUM_STAGES):
            if TILES_PER_PROGRAM > 1:
                loaded = _load_tile(
                    tile_ptrs,
                    tile_rest,
                    first_value + tile * BLOCK_V,
                    KEY_DIM,
                    VALUE_DIM,
                    BLOCK_V,
                    NUM_VALUES,
                    NUM_CHANNELS,
                    KERNEL_SIZE,
                    CONV_RING_LEN,
                )
                v, v_inputs = _convolve_values(
                    loaded, row_x_ptr, x_stride, query_len, offs_t, QUERY_LEN, ACTIVATION
                )
            state, ring_updates, offs_v, mask_v, channels = loaded[:5]
            products = tl.dot(state.to(DTYPE), tl.trans(qk), input_precision="ieee")
            products = tl.dot(
                ring_updates, ring_scores, products * checkpoint_decay, input_precision="ieee"
            )
            output, recalled = tl.split(tl.reshape(products, (BLOCK_V, BLOCK_T, 2)))
            if beta is None:
                updates = v * dt[None, :]
            else:
                updates = (v - recalled * from_start) * beta[None, :]
            output, updates = _add_own_tokens(
                output * from_start, updates, own_scores, beta, QUERY_LEN
            )
            if D_ptr is not None:
                output += D * v

            mask = mask_v & mask_t[None, :]
            out_offs = (tokens[None, :] * NUM_HEADS + head) * VALUE_DIM + offs_v
            tl.store(out_ptr + out_offs, output, mask)
            tl.store(updates_ptr + new_offs + offs_v, updates, mask)
            store_inputs(
                conv_ptr,
                position + offs_t[None, :],
                v_inputs,
                channels,
                mask,
                NUM_CHANNELS,
                CONV_RING_LEN,
            )

        decay_ptrs = decays_ptr + (position + offs_t) % RING_LEN * NUM_HEADS
        tl.store(decay_ptrs, log_decays, mask_t & (first_value == 0))
        if owns_key:
            key_offs = (position + qk_t) % RING_LEN * RING_WIDTH + key_columns
            tl.store(entry_ring_ptr + key_offs, qk, qk_mask & is_key)
            store_inputs(
                conv_ptr,
                position + qk_t,
                qk_inputs,
                qk_channels,
                qk_mask,
                NUM_CHANNELS,
                CONV_RING_LEN,
            )
        # A condition that is always false lets the compiler remove the loop.
        row += tl.num_programs(1)
        has_work = row < (-(2**31) if IS_DECODE_STEP else num_rows)
    pdl_wait(USE_PDL)


@triton.jit
def _load_tile(
    ptrs: tl.tuple,  # to the checkpoint, the ring's updates, and the convolution's tensors
    rest: tl.tuple,  # masks and offsets that all of the row's tiles share
    first_value: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_VALUES: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    CONV_RING_LEN: tl.constexpr,
) -> tl.tuple:
    """All that BLOCK_V rows of the state need and that the previous kernel does not write."""
    state_ptrs, update_ptrs, weight_ptr, bias_ptr, conv_ptr = ptrs
    mask_k, mask_r, first_channel, position, offs_t = rest
    offs_v = first_value + tl.arange(0, BLOCK_V)[:, None]
    mask_v = _within(offs_v, VALUE_DIM, NUM_VALUES)
    channels = first_channel + offs_v
    state = tl.load(state_ptrs + offs_v * KEY_DIM, mask_v & mask_k, 0.0)
    updates = tl.load(update_ptrs + offs_v, mask_r & mask_v, 0.0)
    weights = load_conv_weights(weight_ptr, bias_ptr, channels, mask_v, KERNEL_SIZE)
    earlier = sum_earlier_taps(
        weights, conv_ptr, position, offs_t, channels, mask_v, NUM_CHANNELS, CONV_RING_LEN
    )
    return state, updates, offs_v, mask_v, channels, weights, earlier


@triton.jit
def _convolve_values(
    loaded: tl.tuple,  # from `_load_tile`
    row_x_ptr: tl.tensor,
    x_stride: tl.tensor,
    query_len: tl.tensor,
    offs_t: tl.tensor,
    QUERY_LEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's values [BLOCK_V, BLOCK_T], and the inputs that they come from."""
    mask_v, channels, weights, earlier = loaded[3:]
    offs_t = offs_t[None, :]
    mask = mask_v & (offs_t < query_len)
    x_ptrs = row_x_ptr + channels
    return finish_conv(earlier, weights, x_ptrs, x_stride, offs_t, mask, QUERY_LEN, ACTIVATION)


@triton.jit
def _ring_offsets(
    offs_r: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    RING_LEN: tl.constexpr,
    RING_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the positions from `start` to `end` are in the ring, and their mask: [1, BLOCK_R]."""
    positions = start + offs_r[None, :]
    return positions % RING_LEN * RING_WIDTH, positions < end


@triton.jit
def _read_ring(
    ring: tl.tuple,  # pointers to the head's keys and their mask, to its log decays, and an arange
    start: tl.tensor,
    end: tl.tensor,
    RING_LEN: tl.constexpr,
    RING_WIDTH: tl.constexpr,
    NUM_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys from `start` to `end`, the decay from each to the end, and that over them all."""
    key_ptrs, mask_k, log_decays_ptr, offs_r = ring
    index = (start + offs_r) % RING_LEN
    mask = start + offs_r < end
    keys = tl.load(key_ptrs + index[:, None] * RING_WIDTH, mask[:, None] & mask_k, 0.0)
    log_decays = tl.load(log_decays_ptr + index * NUM_HEADS, mask, 0.0)
    cumulative = tl.cumsum(log_decays, 0)
    total = tl.min(cumulative)
    return keys, tl.exp(total - cumulative), tl.exp(total)


@triton.jit
def _fold(
    state_ptr: tl.tensor,  # [VALUE_DIM, KEY_DIM] the head's checkpoint
    snapshot_ptr: tl.tensor,  # like state_ptr
    has_snapshot: tl.tensor,
    updates_ptr: tl.tensor,  # the head's first update in the ring
    offsets: tl.tuple,  # from `_ring_offsets`
    folded: tl.tuple,  # from `_read_ring`
    first_value: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    TILES_PER_PROGRAM: tl.constexpr,
) -> None:
    """Advance the program's rows of the checkpoint past some of the ring's tokens."""
    ring_offs, mask_r = offsets
    keys, decays, checkpoint_decay = folded
    offs_k = tl.arange(0, keys.shape[1])[None, :]
    for tile in range(TILES_PER_PROGRAM):
        offs_v = first_value + tile * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
        mask_v = _within(offs_v, VALUE_DIM, TILES_PER_PROGRAM * BLOCK_V)
        mask = mask_v & (offs_k < KEY_DIM)
        offs = offs_v * KEY_DIM + offs_k
        state = tl.load(state_ptr + offs, mask, 0.0) * checkpoint_decay
        updates = tl.load(updates_ptr + ring_offs + offs_v, mask_r & mask_v, 0.0)
        decayed = (updates * decays[None, :]).to(keys.dtype)
        state = tl.dot(decayed, keys, state, input_precision="ieee")
        tl.store(state_ptr + offs, state, mask)
        tl.store(snapshot_ptr + offs, state, mask & has_snapshot)


@triton.jit
def _copy_own_channels(
    from_ptr: tl.tensor, to_ptr: tl.tensor, NUM_CHANNELS: tl.constexpr, RING_LEN: tl.constexpr
) -> None:
    """A row's programs share the copy of its convolution's ring."""
    stride = tl.num_programs(0) * _COPIED_CHANNELS
    for start in range(tl.program_id(0) * _COPIED_CHANNELS, NUM_CHANNELS, stride):
        channels = start + tl.arange(0, _COPIED_CHANNELS)
        copy_ring(from_ptr, to_ptr, channels, channels < NUM_CHANNELS, NUM_CHANNELS, RING_LEN)


@triton.jit
def _within(offs: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`offs < SIZE`, for offsets in blocks of BLOCK. It is a constant where those are all full."""
    if SIZE % BLOCK == 0:
        return tl.full(offs.shape, 1, tl.int1)
    else:
        return offs < SIZE


@triton.jit
def _own_scores(qk: tl.tensor, cumulative: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row's keys times its queries, and times its keys, with the decay between the two tokens.

    `cumulative` is the log decay up to each token. Both results are [writing token, reading token].
    """
    BLOCK_T: tl.constexpr = cumulative.shape[0]
    products = tl.dot(qk, tl.trans(qk), input_precision="ieee")
    is_key = tl.arange(0, 2)[None, :, None] == 1
    by_keys = tl.sum(tl.where(is_key, tl.reshape(products, (BLOCK_T, 2, 2 * BLOCK_T)), 0.0), 1)
    with_queries, with_keys = tl.split(tl.reshape(by_keys, (BLOCK_T, BLOCK_T, 2)))
    decays = tl.exp(tl.minimum(cumulative[None, :] - cumulative[:, None], 0.0))
    return with_queries * decays, with_keys * decays


@triton.jit
def _add_own_tokens(
    output: tl.tensor,  # [BLOCK_V, BLOCK_T] from the state before the row
    updates: tl.tensor,  # like `output`
    own_scores: tl.tuple,  # from `_own_scores`
    beta: tl.tensor,  # [BLOCK_T]; None for Mamba-2
    QUERY_LEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add what each token's update gives its own output, and later tokens' outputs and updates."""
    query_scores, key_scores = own_scores
    if QUERY_LEN == 1:
        output += updates * query_scores
    else:
        offs_t = tl.arange(0, output.shape[1])
        for token in tl.range(QUERY_LEN, loop_unroll_factor=min(QUERY_LEN, 4)):
            update = tl.sum(tl.where(offs_t[None, :] == token, updates, 0.0), 1, keep_dims=True)
            is_writer = offs_t[:, None] == token
            scores = tl.sum(tl.where(is_writer, query_scores, 0.0), 0, keep_dims=True)
            output += tl.where(offs_t[None, :] >= token, update * scores, 0.0)
            if beta is not None:
                scores = tl.sum(tl.where(is_writer, key_scores, 0.0), 0, keep_dims=True)
                updates -= tl.where(offs_t[None, :] > token, update * scores * beta[None, :], 0.0)
    return output, updates
