"""Joining the quantized weights of several checkpoint layers, such as Q, K and V, into one."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stepgraph.kernels.linear.weight import Weight
from stepgraph.models.layers.linear import WeightPart


def merge_parts(parts: Iterable[tuple[WeightPart, Weight]], shape: tuple[int, ...]) -> Weight:
    """One weight for a layer of `shape`. Each part is copied as it comes, to bound peak memory."""
    merged = None
    orders: dict[tuple[int, ...], Tensor | None] = {}  # by expert
    for part, weight in parts:
        if merged is None:
            merged = _empty_merged(weight, shape)
        order = orders.setdefault(part.expert, weight.order)
        _require_fit(weight, part, merged, order, "the layers that it runs with as one GEMM")
        copy_part(weight, part, merged)
    assert merged is not None
    if all(order is None for order in orders.values()):
        return merged
    stacked = torch.stack([_explicit_order(order, merged) for order in orders.values()])
    return merged._replace(order=stacked.view(*shape[:-2], -1))


def copy_part(weight: Weight, part: WeightPart, merged: Weight) -> None:
    """Copy `weight` into the rows of `merged` that `part` names."""
    for source, whole in zip(_row_tensors(weight), _row_tensors(merged), strict=True):
        if source is not None and whole is not None:
            part.of(whole).copy_(source)


def check_can_overwrite(weight: Weight, part: WeightPart, merged: Weight) -> None:
    order = None if merged.order is None else merged.order[part.expert]
    _require_fit(weight, part, merged, order, "the loaded layer")


def _empty_merged(like: Weight, shape: tuple[int, ...]) -> Weight:
    data = like.data.new_empty((*shape[:-1], like.data.shape[1]))
    scales, zeros = (
        None if x is None else x.new_empty((*shape[:-1], x.shape[1]))
        for x in (like.scales, like.zeros)
    )
    return type(like)(data, scales, zeros)


def _require_fit(
    weight: Weight, part: WeightPart, merged: Weight, order: Tensor | None, merged_name: str
) -> None:
    if not _fits(weight, merged, order):
        raise ValueError(
            f"{part.name} differs in its bits, groups or activation order from {merged_name}"
        )
    assert weight.scales is not None
    assert merged.scales is not None
    given = weight.scales.dtype
    held = merged.scales.dtype
    # Dummy INT4 weights have float16 scales, and a checkpoint that replaces them may have bfloat16.
    if given != held and torch.finfo(given).eps < torch.finfo(held).eps:
        raise ValueError(
            f"the scales of {part.name} are {given}, and would be rounded to the {held} of "
            f"{merged_name}"
        )


def _fits(weight: Weight, merged: Weight, order: Tensor | None) -> bool:
    """Whether `weight` has the format and row layout of `merged`, and this activation order."""
    if weight.format != merged.format or _row_layout(weight) != _row_layout(merged):
        return False
    if weight.order is order:
        return True
    return torch.equal(_explicit_order(weight.order, weight), _explicit_order(order, weight))


def _explicit_order(order: Tensor | None, weight: Weight) -> Tensor:
    if order is not None:
        return order
    return torch.arange(weight.in_features, dtype=torch.int32, device=weight.data.device)


def _row_tensors(weight: Weight) -> tuple[Tensor | None, ...]:
    """Those that have a row for each output channel."""
    return weight.data, weight.scales, weight.zeros


def _row_layout(weight: Weight) -> list[int | None]:
    return [None if x is None else x.shape[-1] for x in _row_tensors(weight)]
