"""MoE routing on the device: the router's logits, and each token's top-k experts and weights.

One warp holds all of a token's logits. It scores them, and then takes the maximum `top_k` times or
looks the experts up in a table. `Routing` in `reference.py` describes the settings.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.host_math import next_power_of_2
from stepgraph.kernels.linear.gemm import gemm
from stepgraph.kernels.linear.gemv import gemv
from stepgraph.kernels.linear.norm_activation import load_optional
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.moe import reference
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """The usual GEMV or GEMM, with its float32 accumulator stored unrounded."""
    projection = Projection(Weight(weight))
    tiling = tiles.for_linear(x, projection, allow_split_k=False)
    if isinstance(tiling, tiles.GemvTiles):
        return gemv(x, projection, tiling, out_dtype=torch.float32)
    if tiling is not None:
        return gemm(x, projection, tiling, out_dtype=torch.float32)[0]
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.t(), out_dtype=torch.float32)
    return reference.router_logits(x, weight)


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, owners: Tensor
) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = logits.shape
    topk_ids = owners.new_empty((num_tokens, routing.top_k))
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    _route_topk[(num_tokens,)](
        logits_ptr=logits,
        bias_ptr=bias,
        token_slots_ptr=owners,
        topk_ids_ptr=topk_ids,
        topk_weights_ptr=topk_weights,
        logits_stride=logits.stride(0),
        scale=routing.scale,
        NUM_EXPERTS=num_experts,
        PADDED_EXPERTS=next_power_of_2(num_experts),
        TOP_K=routing.top_k,
        SCORING=routing.scoring,
        NORMALIZE=routing.normalize,
        NUM_GROUPS=routing.groups,
        PADDED_GROUPS=next_power_of_2(routing.groups),
        TOP_GROUPS=routing.top_groups,
        GROUP_TOP_K=routing.group_leaders,
        num_warps=1,
        **pdl_options(),
    )
    return topk_ids, topk_weights


def route_by_hash(
    logits: Tensor, table: Tensor, token_ids: Tensor, routing: Routing, owners: Tensor
) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = logits.shape
    topk_ids = owners.new_empty((num_tokens, routing.top_k))
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    _route_by_hash[(num_tokens,)](
        logits_ptr=logits,
        table_ptr=table,
        token_ids_ptr=token_ids,
        token_slots_ptr=owners,
        topk_ids_ptr=topk_ids,
        topk_weights_ptr=topk_weights,
        logits_stride=logits.stride(0),
        scale=routing.scale,
        NUM_EXPERTS=num_experts,
        PADDED_EXPERTS=next_power_of_2(num_experts),
        TOP_K=routing.top_k,
        PADDED_TOP_K=next_power_of_2(routing.top_k),
        SCORING=routing.scoring,
        NORMALIZE=routing.normalize,
        num_warps=1,
        **pdl_options(),
    )
    return topk_ids, topk_weights


@triton.jit
def _route_topk(
    # Pointers
    logits_ptr: tl.tensor,  # [num_tokens, NUM_EXPERTS]
    bias_ptr: tl.tensor,  # [NUM_EXPERTS] changes the choice but not the weights; or None
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 marks padding, which gets expert -1
    topk_ids_ptr: tl.tensor,  # [num_tokens, TOP_K] written, best first
    topk_weights_ptr: tl.tensor,  # [num_tokens, TOP_K] written
    # Strides
    logits_stride: tl.tensor,
    # Scalars
    scale: tl.tensor,  # multiplies the weights
    # Constants
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,  # rounded up to a power of two
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,  # a key of `SCORING_FUNCTIONS`
    NORMALIZE: tl.constexpr,  # divide the top-k weights by their sum
    NUM_GROUPS: tl.constexpr,  # over 1 for grouped top-k
    PADDED_GROUPS: tl.constexpr,  # rounded up to a power of two
    TOP_GROUPS: tl.constexpr,  # groups whose experts may be chosen
    GROUP_TOP_K: tl.constexpr,  # a group is ranked by the sum of its best 1 or 2 experts
    USE_PDL: tl.constexpr,
) -> None:
    """One program, of one warp, routes one token. Grid: (tokens,).

    It picks TOP_K distinct experts even from NaN or infinite logits, as later kernels need.
    """
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, PADDED_EXPERTS)
    mask = experts < NUM_EXPERTS
    is_padding = tl.load(token_slots_ptr + token) < 0
    bias = load_optional(bias_ptr, experts, mask, 0.0)
    pdl_wait(USE_PDL)

    logit_ptrs = logits_ptr + token * logits_stride + experts
    logits = tl.load(logit_ptrs, mask=mask, other=float("-inf")).to(tl.float32)
    probs = _score(logits, SCORING)
    biased_probs = probs + bias
    # NaN becomes -1e30 for the choice. It stays in the weights, and so still reaches the output.
    biased_probs = tl.where(biased_probs > -1e30, biased_probs, -1e30)
    if NUM_GROUPS > 1:
        mask &= _in_top_groups(
            biased_probs, NUM_EXPERTS, NUM_GROUPS, PADDED_GROUPS, TOP_GROUPS, GROUP_TOP_K
        )

    ranks = _topk_ranks(biased_probs, mask, TOP_K)
    if NORMALIZE:
        probs /= tl.sum(tl.where(ranks >= 0, probs, 0.0)) + 1e-20
    id_ptrs = topk_ids_ptr + token * TOP_K + ranks
    ids = tl.where(is_padding, -1, experts)
    is_chosen = ranks >= 0
    tl.store(id_ptrs, ids, mask=is_chosen)
    tl.store(topk_weights_ptr + token * TOP_K + ranks, probs * scale, mask=is_chosen)


@triton.jit
def _route_by_hash(
    # Pointers
    logits_ptr: tl.tensor,  # [num_tokens, NUM_EXPERTS]
    table_ptr: tl.tensor,  # [vocab_size, TOP_K] the experts of each token id
    token_ids_ptr: tl.tensor,  # [num_tokens]
    token_slots_ptr: tl.tensor,  # [num_tokens] -1 marks padding, which gets expert -1
    topk_ids_ptr: tl.tensor,  # [num_tokens, TOP_K] written
    topk_weights_ptr: tl.tensor,  # [num_tokens, TOP_K] written
    # Strides
    logits_stride: tl.tensor,
    # Scalars
    scale: tl.tensor,  # multiplies the weights
    # Constants
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,  # rounded up to a power of two
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,  # rounded up to a power of two
    SCORING: tl.constexpr,  # a key of `SCORING_FUNCTIONS`
    NORMALIZE: tl.constexpr,  # divide the top-k weights by their sum
    USE_PDL: tl.constexpr,
) -> None:
    """One program, of one warp, routes one token. Grid: (tokens,)."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    offs_k = tl.arange(0, PADDED_TOP_K)
    mask_k = offs_k < TOP_K
    is_real = tl.load(token_slots_ptr + token) >= 0
    row_ptr = table_ptr + tl.load(token_ids_ptr + token) * TOP_K
    ids = tl.load(row_ptr + offs_k, mask=mask_k & is_real, other=-1).to(tl.int32)
    is_same = ids[:, None] == ids[None, :]
    num_mentions = tl.sum(is_same.to(tl.int32), 1)
    first_mention = tl.min(tl.where(is_same, offs_k[None, :], TOP_K), 1)
    pdl_wait(USE_PDL)

    experts = tl.arange(0, PADDED_EXPERTS)
    logit_ptrs = logits_ptr + token * logits_stride + experts
    logits = tl.load(logit_ptrs, mask=experts < NUM_EXPERTS, other=float("-inf")).to(tl.float32)
    probs = _score(logits, SCORING)
    weights = tl.sum(tl.where(ids[:, None] == experts[None, :], probs[None, :], 0.0), 1)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    offs = token * TOP_K + offs_k
    tl.store(topk_ids_ptr + offs, tl.where(first_mention == offs_k, ids, -1), mask=mask_k)
    tl.store(topk_weights_ptr + offs, weights * scale * num_mentions, mask=mask_k)


@triton.jit
def _score(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        probs = tl.exp(logits - tl.max(logits))
        return probs / tl.sum(probs)
    elif SCORING == "sigmoid":
        return tl.sigmoid(logits)
    else:
        tl.static_assert(SCORING == "sqrtsoftplus")
        # 1 + tail would round a small tail away, so the logarithm's series takes over there.
        tail = tl.exp(-tl.abs(logits))
        series = tail * (1 - tail * (1 / 2 - tail * (1 / 3 - tail / 4)))
        log1p = tl.where(tail < 1 / 32, series, tl.log(1 + tail))
        return tl.sqrt(tl.maximum(logits, 0.0) + log1p)


@triton.jit
def _topk_ranks(values: tl.tensor, mask: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """0 to K - 1 for the K largest unmasked values, and -1 for the rest. Lower indices win ties."""
    INT32_MIN: tl.constexpr = -(2**31)
    index = tl.arange(0, values.shape[0])
    # Map floats to integers in the same order: a warp finds an integer maximum in one instruction.
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(mask, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), INT32_MIN)
    ranks = tl.full(values.shape, -1, tl.int32)
    for rank in tl.static_range(K):
        argmax = tl.min(tl.where(keys == tl.max(keys), index, 2**30))
        is_argmax = index == argmax
        ranks = tl.where(is_argmax, rank, ranks)
        keys = tl.where(is_argmax, INT32_MIN, keys)
    return ranks


@triton.jit
def _in_top_groups(
    probs: tl.tensor,  # [PADDED_EXPERTS]
    NUM_EXPERTS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
) -> tl.tensor:
    """For each expert, whether its group is among the best TOP_GROUPS."""
    experts = tl.arange(0, probs.shape[0])[None, :]
    groups = tl.arange(0, PADDED_GROUPS)
    in_group = experts // (NUM_EXPERTS // NUM_GROUPS) == groups[:, None]  # [groups, experts]
    member_probs = tl.where(in_group, probs[None, :], -1e30)
    group_probs, best_expert = tl.max(member_probs, 1, return_indices=True)
    if GROUP_TOP_K == 2:
        group_probs += tl.max(tl.where(experts == best_expert[:, None], -1e30, member_probs), 1)
    group_ranks = _topk_ranks(group_probs, groups < NUM_GROUPS, TOP_GROUPS)
    return tl.max(tl.where(in_group, group_ranks[:, None], -1), 0) >= 0
