"""A consumer warpgroup: the online softmax of 64 queries, with asynchronous `wgmma`.

The two consumers take turns at the tensor cores (ping-pong), so that one's softmax runs during the
other's multiplications.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from stepgraph.kernels.attention.hopper.fp8_cache import convert_queries
from stepgraph.kernels.attention.hopper.query_tiles import (
    QueryTile,
    Work,
    count_waves,
    load_member_rows,
    load_tile,
)
from stepgraph.kernels.attention.online_softmax import apply_softcap, load_sinks
from stepgraph.kernels.ring_buffer import release, wait_until_full
from stepgraph.kernels.step.fields import PREFIX_ROW_FIRST_PARTIAL, PREFIX_ROW_STRIDE
from stepgraph.kernels.warpgroups import ROW_MAJOR, WARPGROUP_M

_FIRST_TURN_BARRIER = gl.constexpr(8)
"""The consumers' two named barriers. Triton gives lower numbers to the warpgroups."""


@gluon.jit
def consume(
    work: Work,
    rings: gl.tuple,  # of queries, keys and values
    outputs: gl.tuple,  # the kernel's out_ptr, prefix_out_ptr and prefix_lse_ptr, then any v_scale
    sinks: gl.tuple,  # the kernel's sinks_ptr, if it has one
    qk_scale: gl.tensor,
    # Constants
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    QUERY_LEN: gl.constexpr,
    WINDOW: gl.constexpr,
    SOFTCAP: gl.constexpr,
    CONSUMER: gl.constexpr,  # 0 or 1: which half of each query tile is this one's
) -> None:
    """For each query tile, attend from its last keys to its first, and store the result."""
    q_ring, k_ring, v_ring = rings
    GROUP_SIZE: gl.constexpr = NUM_HEADS // NUM_KV_HEADS
    DTYPE: gl.constexpr = k_ring[0].dtype
    OUT_DTYPE: gl.constexpr = outputs[0].dtype.element_ty  # that of the queries in memory
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    BLOCK_D: gl.constexpr = k_ring[0].shape[2]
    SCORE_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_D, 16])
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, SCORE_LAYOUT)
    no_scores = gl.zeros((WARPGROUP_M, BLOCK_N), gl.float32, SCORE_LAYOUT)
    q_turn = gl.to_tensor(CONSUMER).to(gl.uint32)
    kv_turn = gl.to_tensor(0).to(gl.uint32)
    if CONSUMER == 1:
        _pass_tensor_cores(CONSUMER)

    for wave in range(count_waves(work)):
        tile = load_tile(work, wave, NUM_HEADS, NUM_KV_HEADS, QUERY_LEN, WINDOW)
        if tile.start_m < tile.end_m:
            start_m = tile.start_m + CONSUMER * WARPGROUP_M
            offs_m = start_m + gl.arange(0, WARPGROUP_M, ROW_LAYOUT)
            last_kv_tile = (tile.kv_end - 1 - tile.kv_start) // BLOCK_N
            # Each query's last key, counted from the start of the current tile of keys.
            diagonal = gl.minimum(tile.first_position + offs_m // GROUP_SIZE, tile.kv_end - 1)
            diagonal -= tile.kv_start + last_kv_tile * BLOCK_N
            num_unmasked = 0
            if not WINDOW:
                seen_by_all = tile.first_position + start_m // GROUP_SIZE + 1 - tile.kv_start
                num_unmasked = gl.minimum(seen_by_all // BLOCK_N, last_kv_tile)

            if len(sinks):  # prefix items get none: decode attention adds their rows' sinks
                head = tile.kv_head * GROUP_SIZE + offs_m % GROUP_SIZE
                has_sink = (offs_m < tile.end_m) & (tile.partial < 0)
                sink_scores = load_sinks(sinks[0], head, has_sink)

            # The first tile of keys has no earlier probabilities to multiply meanwhile.
            q = wait_until_full(q_ring, q_turn)
            if OUT_DTYPE != DTYPE:
                convert_queries(q)
            k = wait_until_full(k_ring, kv_turn)
            scores = warpgroup_mma(q, k.permute((1, 0)), no_scores, use_acc=False)
            release(k_ring, kv_turn)
            row_max = gl.full((WARPGROUP_M,), -1e30, gl.float32, ROW_LAYOUT)
            row_sum = gl.zeros((WARPGROUP_M,), gl.float32, ROW_LAYOUT)
            probs, rescale, row_max, row_sum = _softmax(
                scores, row_max, row_sum, qk_scale, diagonal, WINDOW, SOFTCAP
            )
            packed = _pack(probs, DTYPE)
            acc = gl.zeros((WARPGROUP_M, BLOCK_D), gl.float32, ACC_LAYOUT)

            for stage in gl.static_range(1 if WINDOW else 2):  # with a mask, and then without
                for _ in range(num_unmasked if stage else last_kv_tile - num_unmasked):
                    # Start this tile's scores and the previous tile's values together.
                    k = wait_until_full(k_ring, kv_turn + 1)
                    _take_tensor_cores(CONSUMER)
                    pending_scores = warpgroup_mma(
                        q, k.permute((1, 0)), no_scores, use_acc=False, is_async=True
                    )
                    v = wait_until_full(v_ring, kv_turn)
                    pending_acc = warpgroup_mma(
                        _unpack(packed, DTYPE, ACC_LAYOUT), v, acc, is_async=True
                    )
                    _pass_tensor_cores(CONSUMER)

                    scores = warpgroup_mma_wait(1, [pending_scores])
                    release(k_ring, kv_turn + 1)
                    diagonal += BLOCK_N
                    probs, rescale, row_max, row_sum = _softmax(
                        scores,
                        row_max,
                        row_sum,
                        qk_scale,
                        None if stage else diagonal,
                        WINDOW,
                        SOFTCAP,
                    )
                    acc = warpgroup_mma_wait(0, [pending_acc])
                    release(v_ring, kv_turn)
                    packed = _pack(probs, DTYPE)
                    acc = _scale_rows(acc, rescale)
                    kv_turn += 1
            release(q_ring, q_turn)
            q_turn += 2

            v = wait_until_full(v_ring, kv_turn)
            acc = warpgroup_mma(_unpack(packed, DTYPE, ACC_LAYOUT), v, acc)
            release(v_ring, kv_turn)
            kv_turn += 1
            if len(sinks):  # if this overflows, the output is 0, as it should be
                row_sum += gl.exp2(sink_scores - row_max)
            factors = 1.0 / row_sum
            if len(outputs) > 3:
                factors *= gl.where(tile.partial < 0, outputs[3], 1.0)  # see `PrefixPartials`
            output = gl.convert_layout(_scale_rows(acc, factors).to(OUT_DTYPE), ROW_MAJOR)
            if tile.partial < 0:
                _store_output(outputs[0], output, tile, start_m, NUM_HEADS, GROUP_SIZE, HEAD_DIM)
            else:
                lse = row_max + gl.log2(row_sum)
                NUM_QUERIES: gl.constexpr = QUERY_LEN * GROUP_SIZE
                _store_partials(
                    outputs, output, lse, work, tile, start_m, NUM_KV_HEADS, NUM_QUERIES
                )
    if CONSUMER == 0:  # so that no barrier is left half reached
        _take_tensor_cores(CONSUMER)


@gluon.jit
def _softmax(
    scores: gl.tensor,  # [64, BLOCK_N] not yet scaled
    row_max: gl.tensor,
    row_sum: gl.tensor,
    qk_scale: gl.tensor,
    diagonal: gl.tensor,  # [64] each query's position, counted from the tile's first key; or None
    WINDOW: gl.constexpr,
    SOFTCAP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A step of the online softmax without the values: probs, rescale, row_max and row_sum."""
    if SOFTCAP > 0:
        scores = apply_softcap(scores * qk_scale, SOFTCAP)
        qk_scale = 1.0
    if diagonal is not None:
        offs_n = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = offs_n <= diagonal[:, None]
        if WINDOW:
            visible &= offs_n > (diagonal - WINDOW)[:, None]
        scores = gl.where(visible, scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * qk_scale)
    probs = gl.exp2(scores * qk_scale - new_max[:, None])  # one FMA for each score
    rescale = gl.exp2(row_max - new_max)
    return probs, rescale, new_max, row_sum * rescale + gl.sum(probs, 1)


@gluon.jit
def _scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return acc * gl.convert_layout(factors, ROW_LAYOUT, assert_trivial=True)[:, None]


@gluon.jit
def _pack(probs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two in a register. A loop would carry 16-bit values in one each."""
    low, high = gl.split(probs.reshape(probs.shape[0], probs.shape[1] // 2, 2))
    KIND: gl.constexpr = "bf16x2" if gl.bfloat16 == DTYPE else "f16x2"
    return gl.inline_asm_elementwise(
        "cvt.rn." + KIND + ".f32 $0, $2, $1;", "=r,r,r", [low, high], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def _unpack(packed: gl.tensor, DTYPE: gl.constexpr, ACC_LAYOUT: gl.constexpr) -> gl.tensor:
    """The inverse of `_pack`, as `wgmma`'s left operand. It compiles to no instruction."""
    low = packed.to(gl.int16).to(DTYPE, bitcast=True)
    high = (packed >> 16).to(gl.int16).to(DTYPE, bitcast=True)
    probs = gl.join(low, high).reshape(packed.shape[0], packed.shape[1] * 2)
    return gl.convert_layout(probs, gl.DotOperandLayout(0, ACC_LAYOUT, 2), assert_trivial=True)


@gluon.jit
def _store_output(
    out_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    output: gl.tensor,  # [64, BLOCK_D]
    tile: QueryTile,
    start_m: gl.tensor,
    NUM_HEADS: gl.constexpr,
    GROUP_SIZE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
) -> None:
    offs_m = start_m + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, ROW_MAJOR))[:, None]
    offs_d = gl.arange(0, output.shape[1], gl.SliceLayout(0, ROW_MAJOR))[None, :]
    out_ptr += (tile.first.to(gl.int64) * NUM_HEADS + tile.kv_head * GROUP_SIZE) * HEAD_DIM
    head = offs_m // GROUP_SIZE * NUM_HEADS + offs_m % GROUP_SIZE
    mask = (offs_m < tile.end_m) & (offs_d < HEAD_DIM)
    gl.store(out_ptr + head * HEAD_DIM + offs_d, output, mask)


@gluon.jit
def _store_partials(
    outputs: gl.tuple,
    output: gl.tensor,  # [64, BLOCK_D]
    lse: gl.tensor,  # [64]
    work: Work,
    tile: QueryTile,
    start_m: gl.tensor,
    NUM_KV_HEADS: gl.constexpr,
    NUM_QUERIES: gl.constexpr,  # of one row, for one KV head
) -> None:
    """See `PrefixPartials`."""
    prefix_out_ptr = outputs[1]
    prefix_lse_ptr = outputs[2]
    BLOCK_D: gl.constexpr = output.shape[1]
    offs_m = start_m + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, ROW_MAJOR))
    offs_d = gl.arange(0, BLOCK_D, gl.SliceLayout(0, ROW_MAJOR))[None, :]
    row = load_member_rows(work, tile, offs_m, NUM_QUERIES)
    partial = gl.load(work.prefix_rows_ptr + row * PREFIX_ROW_STRIDE + PREFIX_ROW_FIRST_PARTIAL)
    partial += tile.partial
    index = (partial * NUM_KV_HEADS + tile.kv_head) * NUM_QUERIES + offs_m % NUM_QUERIES
    mask_m = offs_m < tile.end_m
    out_ptrs = prefix_out_ptr + index.to(gl.int64)[:, None] * BLOCK_D + offs_d
    gl.store(out_ptrs, output, mask_m[:, None])
    gl.store(prefix_lse_ptr + index, gl.convert_layout(lse, offs_m.type.layout), mask_m)


@gluon.jit
def _take_tensor_cores(CONSUMER: gl.constexpr) -> None:
    """Wait until the other consumer has started its multiplications."""
    _named_barrier("bar.sync", _FIRST_TURN_BARRIER + CONSUMER)


@gluon.jit
def _pass_tensor_cores(CONSUMER: gl.constexpr) -> None:
    _named_barrier("bar.arrive", _FIRST_TURN_BARRIER + 1 - CONSUMER)


@gluon.jit
def _named_barrier(INSTRUCTION: gl.constexpr, BARRIER: gl.constexpr) -> None:
    """A barrier of both consumers' 256 threads."""
    gl.inline_asm_elementwise(
        INSTRUCTION + " $1, 256; mov.u32 $0, 0;",
        "=r,r",
        [gl.to_tensor(BARRIER)],
        gl.int32,
        is_pure=False,
        pack=1,
    )
