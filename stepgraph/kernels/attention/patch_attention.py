"""Encoder attention for a vision tower, whose rows are long and whose heads have 64 to 80 elements.

Unlike `non_causal.py`, it masks only a row's last tile of keys, and takes a head in two parts, so
that one of 72 elements costs 80 and not 128. Its strides are constants, since Triton vectorizes
loads only for a stride that it knows to be aligned. A step has no padding.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.attention import non_causal, tiles
from stepgraph.kernels.attention.online_softmax import LOG2_E
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait

_MAIN_D = tl.constexpr(64)
_REST_D = tl.constexpr(16)
_NUM_PROBES = tl.constexpr(256)
"""Tokens that the search for a row's end reads at once."""


def attend_within_images(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, scale: float
) -> Tensor:
    num_tokens, num_heads, head_dim = query.shape
    if query.element_size() != 2 or not 0 <= head_dim - _MAIN_D.value <= _REST_D.value:
        return non_causal.attend_within(query, key, value, positions, owners, scale)
    output = query.new_empty(query.shape)
    config = tiles.for_patch_attention(head_dim)
    _patch_attention[(cdiv(num_tokens, config.block_m), num_heads)](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        positions_ptr=positions,
        out_ptr=output,
        qk_scale=scale * LOG2_E,
        num_tokens=num_tokens,
        Q_TOKEN_STRIDE=query.stride(0),
        Q_HEAD_STRIDE=query.stride(1),
        K_TOKEN_STRIDE=key.stride(0),
        K_HEAD_STRIDE=key.stride(1),
        V_TOKEN_STRIDE=value.stride(0),
        V_HEAD_STRIDE=value.stride(1),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(),
    )
    return output


@triton.jit(do_not_specialize=["num_tokens"])
def _patch_attention(
    # Pointers
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    k_ptr: tl.tensor,  # like q_ptr
    v_ptr: tl.tensor,  # like q_ptr
    positions_ptr: tl.tensor,  # [num_tokens] each row starts at 0
    out_ptr: tl.tensor,  # like q_ptr, but dense
    # Scalars
    qk_scale: tl.tensor,  # the softmax scale times log2(e)
    num_tokens: tl.tensor,
    # Strides
    Q_TOKEN_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    K_TOKEN_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    V_TOKEN_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr,
    # Constants
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends for one head of BLOCK_M consecutive tokens, a row at a time.

    Grid: (token tiles, heads).
    """
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    first_token = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[:, None]
    q_ptrs = q_ptr + first_token.to(tl.int64) * Q_TOKEN_STRIDE + head * Q_HEAD_STRIDE
    q_ptrs += offs_m * Q_TOKEN_STRIDE
    out_ptrs = out_ptr + (first_token.to(tl.int64) * NUM_HEADS + head) * HEAD_DIM
    out_ptrs += offs_m * (NUM_HEADS * HEAD_DIM)

    next_token = first_token
    while next_token < tl.minimum(first_token + BLOCK_M, num_tokens):
        row_start = next_token - tl.load(positions_ptr + next_token)
        row_len = _find_row_len(positions_ptr + row_start, num_tokens - row_start)
        row_end = row_start + row_len
        in_row = (first_token + offs_m >= next_token) & (first_token + offs_m < row_end)
        q = _load_heads(q_ptrs, in_row, HEAD_DIM)
        k_row_ptr = k_ptr + row_start.to(tl.int64) * K_TOKEN_STRIDE + head * K_HEAD_STRIDE
        v_row_ptr = v_ptr + row_start.to(tl.int64) * V_TOKEN_STRIDE + head * V_HEAD_STRIDE

        acc = tl.zeros((BLOCK_M, _MAIN_D), tl.float32)
        rest_acc = tl.zeros((BLOCK_M, _REST_D), tl.float32)
        row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        whole_len = row_len // BLOCK_N * BLOCK_N
        for _ in range(0, whole_len, BLOCK_N):
            k = _load_heads(k_row_ptr + offs_n * K_TOKEN_STRIDE, None, HEAD_DIM)
            v = _load_heads(v_row_ptr + offs_n * V_TOKEN_STRIDE, None, HEAD_DIM)
            acc, rest_acc, row_max, row_sum = _attend_tile(
                q, k, v, None, acc, rest_acc, row_max, row_sum, qk_scale, HEAD_DIM
            )
            k_row_ptr += BLOCK_N * K_TOKEN_STRIDE
            v_row_ptr += BLOCK_N * V_TOKEN_STRIDE
        if whole_len < row_len:
            is_key = offs_n < row_len - whole_len
            last_k = _load_heads(k_row_ptr + offs_n * K_TOKEN_STRIDE, is_key, HEAD_DIM)
            last_v = _load_heads(v_row_ptr + offs_n * V_TOKEN_STRIDE, is_key, HEAD_DIM)
            num_keys = row_len - whole_len
            acc, rest_acc, row_max, row_sum = _attend_tile(
                q, last_k, last_v, num_keys, acc, rest_acc, row_max, row_sum, qk_scale, HEAD_DIM
            )

        tl.store(out_ptrs + tl.arange(0, _MAIN_D)[None, :], acc / row_sum[:, None], in_row)
        if HEAD_DIM > _MAIN_D:
            offs_d = _MAIN_D + tl.arange(0, _REST_D)[None, :]
            tl.store(out_ptrs + offs_d, rest_acc / row_sum[:, None], in_row & (offs_d < HEAD_DIM))
        next_token = row_end


@triton.jit
def _load_heads(
    head_ptrs: tl.tensor,  # [tokens, 1] the first element of each token's head
    mask: tl.tensor,  # [tokens, 1] or None
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first 64 elements, and the rest. A head of 64 gives the first twice."""
    offs_d = tl.arange(0, _MAIN_D)[None, :]
    rest_offs_d = _MAIN_D + tl.arange(0, _REST_D)[None, :]
    rest_mask = rest_offs_d < HEAD_DIM
    if mask is None:
        main = tl.load(head_ptrs + offs_d)
    else:
        main = tl.load(head_ptrs + offs_d, mask, 0.0)
        rest_mask = rest_mask & mask
    rest = tl.load(head_ptrs + rest_offs_d, rest_mask, 0.0) if HEAD_DIM > _MAIN_D else main
    return main, rest


@triton.jit
def _attend_tile(
    q: tl.tuple,  # these three are from `_load_heads`
    k: tl.tuple,
    v: tl.tuple,
    num_keys: tl.tensor,  # None for a whole tile
    acc: tl.tensor,
    rest_acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    qk_scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    scores = tl.dot(q[0], tl.trans(k[0]))
    if HEAD_DIM > _MAIN_D:
        scores = tl.dot(q[1], tl.trans(k[1]), scores)
    if num_keys is not None:
        is_key = tl.arange(0, scores.shape[1])[None, :] < num_keys
        scores = tl.where(is_key, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
    probs = tl.exp2(scores * qk_scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(probs, 1)
    probs = probs.to(v[0].dtype)
    acc = tl.dot(probs, v[0], acc * rescale[:, None])
    if HEAD_DIM > _MAIN_D:
        rest_acc = tl.dot(probs, v[1], rest_acc * rescale[:, None])
    return acc, rest_acc, new_max, row_sum


@triton.jit
def _find_row_len(row_positions_ptr: tl.tensor, max_len: tl.tensor) -> tl.tensor:
    """A token belongs to the row if its position is its distance from the row's start."""
    probes = tl.arange(0, _NUM_PROBES)
    known = max_len * 0  # an index in the row
    num_found = known + _NUM_PROBES
    while num_found == _NUM_PROBES:  # in long strides
        index = known + (1 + probes) * _NUM_PROBES
        found = tl.load(row_positions_ptr + index, index < max_len, -1) == index
        num_found = tl.sum(found.to(tl.int32))
        known += num_found * _NUM_PROBES
    index = known + probes
    found = tl.load(row_positions_ptr + index, index < max_len, -1) == index
    return known + tl.sum(found.to(tl.int32))
