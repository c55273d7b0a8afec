"""Choosing each token's experts, and listing each expert's tokens, without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels import tiles
from stepgraph.kernels.linear.gemm import by_dot
from stepgraph.kernels.linear.gemv import by_reduction
from stepgraph.kernels.linear.norm_activation import load_or
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.moe import reference
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """The kernels of `project`, which store their float32 sums without rounding them."""
    projection = Projection(Weight(weight))
    chosen = tiles.for_product(x, projection, may_split=False)
    if isinstance(chosen, tiles.ReductionTiles):
        return by_reduction(x, None, projection, None, chosen, dtype=torch.float32)
    if chosen:
        return by_dot(x, projection, chosen, torch.float32)[0]
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.t(), out_dtype=torch.float32)
    return reference.router_logits(x, weight)


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, owners: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    chosen = owners.new_empty((tokens, routing.top_k))
    shares = torch.empty_like(chosen, dtype=torch.float32)
    _route[(tokens,)](
        logits, bias, owners, chosen, shares, logits.stride(0), routing.scale, EXPERTS=experts,
        PADDED=triton.next_power_of_2(experts), TOP_K=routing.top_k, SCORING=routing.scoring,
        NORMALIZE=routing.normalize, GROUPS=routing.groups, TOP_GROUPS=routing.top_groups,
        LEADERS=routing.group_leaders, PADDED_GROUPS=triton.next_power_of_2(routing.groups),
        num_warps=1, **pdl_options(),
    )  # fmt: skip
    return chosen, shares


def group_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """[experts] counts, and [experts, tokens] whose first so many index the flattened `chosen`."""
    tokens, top_k = chosen.shape
    counts, pairs = chosen.new_empty(experts), chosen.new_empty((experts, tokens))
    few = tokens <= 128
    _group[(experts,)](
        chosen, counts, pairs, tokens, TOP_K=top_k, PADDED_K=triton.next_power_of_2(top_k),
        TILE=128 if few else 1024, num_warps=4 if few else 16, **pdl_options(),
    )  # fmt: skip
    return counts, pairs


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, owners: tl.tensor, chosen: tl.tensor, shares: tl.tensor,
    stride: tl.tensor, scale: tl.tensor, EXPERTS: tl.constexpr, PADDED: tl.constexpr,
    TOP_K: tl.constexpr, SCORING: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    LEADERS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One warp routes one token. Whatever its logits hold, it picks `TOP_K` different experts."""
    pdl_launch_dependents(USE_PDL)
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    real, is_padding = expert < EXPERTS, tl.load(owners + token) < 0
    biases = load_or(bias, expert, real, 0.0)
    pdl_wait(USE_PDL)
    x = tl.load(logits + token * stride + expert, real, float("-inf")).to(tl.float32)
    if SCORING == "softmax":
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    merit = scores + biases
    merit = tl.where(merit > -1e30, merit, -1e30)  # NaN too: it reaches the result by its share
    if GROUPS > 1:
        real &= _in_best_groups(
            merit, EXPERTS // GROUPS, GROUPS, PADDED_GROUPS, TOP_GROUPS, LEADERS
        )

    place = _places(merit, real, TOP_K)
    if NORMALIZE:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0)) + 1e-20
    tl.store(chosen + token * TOP_K + place, tl.where(is_padding, -1, expert), place >= 0)
    tl.store(shares + token * TOP_K + place, scores * scale, place >= 0)


@triton.jit
def _places(merit: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The rank of each of the best `COUNT`, and -1 for the rest."""
    index = tl.arange(0, merit.shape[0])
    bits = merit.to(tl.int32, bitcast=True)  # a warp finds the largest integer in one instruction
    keys = tl.where(allowed, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), -(2**31))
    place = tl.full(merit.shape, -1, tl.int32)
    for rank in tl.static_range(COUNT):
        wins = index == tl.min(tl.where(keys == tl.max(keys), index, 2**30))
        place, keys = tl.where(wins, rank, place), tl.where(wins, -(2**31), keys)
    return place


@triton.jit
def _in_best_groups(
    merit: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, LEADERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    expert, group = tl.arange(0, merit.shape[0])[None, :], tl.arange(0, PADDED_GROUPS)
    belongs = expert // SIZE == group[:, None]
    members = tl.where(belongs, merit[None, :], -1e30)
    worth, leader = tl.max(members, 1, return_indices=True)
    if LEADERS == 2:
        worth += tl.max(tl.where(expert == leader[:, None], -1e30, members), 1)
    places = _places(worth, group < GROUPS, TOP_GROUPS)
    return tl.max(tl.where(belongs, places[:, None], -1), 0) >= 0


@triton.jit(do_not_specialize=["tokens"])
def _group(
    chosen: tl.tensor, counts: tl.tensor, pairs: tl.tensor, tokens: tl.tensor,
    TOP_K: tl.constexpr, PADDED_K: tl.constexpr, TILE: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program lists the (token, choice) pairs of one expert, in the tokens' order."""
    pdl_launch_dependents(USE_PDL)
    expert, place, count = tl.program_id(0), tl.arange(0, PADDED_K)[None, :], 0
    pdl_wait(USE_PDL)
    for start in range(0, tokens, TILE):
        token = start + tl.arange(0, TILE)[:, None]
        experts = tl.load(chosen + token * TOP_K + place, (token < tokens) & (place < TOP_K), -1)
        pair = tl.max(tl.where(experts == expert, token * TOP_K + place, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(found, 0) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)
