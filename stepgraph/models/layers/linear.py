"""Layers that hold a matrix. Loading a quantized checkpoint replaces `weight` with `packed`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.linear.ops import ProjectCall
from stepgraph.kernels.linear.weight import Weight


def unloaded(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class WeightPart(NamedTuple):
    """One of the checkpoint's layers, and the lines of ours that it fills."""

    name: str
    lines: slice
    expert: tuple[int, ...] = ()

    def of(self, whole: Tensor) -> Tensor:
        return whole[self.expert][self.lines]


class PackedWeight(nn.Module):
    def __init__(self, weight: Weight, platform: str) -> None:
        super().__init__()
        self.platform = platform
        for name, tensor in weight._asdict().items():
            self.register_buffer(name, tensor, persistent=False)

    def tensors(self) -> tuple[Any, Any, Any, Any]:
        return self.data, self.scales, self.zeros, self.order


class Matrix(nn.Module):
    weight: Tensor
    packed: PackedWeight | None
    bias: Tensor | None

    transposed = False
    """Whether the checkpoint holds the weight as [inputs, outputs]."""
    packable = True
    """If not, it is never quantized, and is unpacked if the checkpoint has it so."""

    def __init__(self, *shape: int, bias: bool = False) -> None:
        super().__init__()
        self.shape, self.weight, self.packed = shape, unloaded(*shape), None
        self.bias = unloaded(*shape[:-1]) if bias else None

    def resize(self, *shape: int) -> None:
        """Before loading."""
        self.shape, self.weight = shape, unloaded(*shape)
        self.bias = None if self.bias is None else unloaded(*shape[:-1])

    def pieces(self, path: str) -> Iterator[WeightPart]:
        yield WeightPart(path, slice(0, self.shape[0]))


class Linear(Matrix):
    adapter: Any
    """Adds LoRA's term, in the model's twin that has one."""
    adaptable = True
    """If not, something reads its weight, or needs its result to be exact."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,
        packable: bool = True,
    ) -> None:
        super().__init__(outputs, inputs, bias=bias)
        self.transposed, self.packable, self.adapter = transposed, packable, None
        self.outputs = outputs
        """Of the whole layer, if ranks share it."""
        self.all_reduce_ranks: list[int] = []
        self.all_gather_ranks: list[int] = []
        """The ranks that hold its other inputs, or its other lines."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2 and (self.packed is not None or self.adapter is not None):
            return Linear.forward(self, x.reshape(-1, self.shape[1])).view(*x.shape[:-1], -1)
        if self.all_gather_ranks:
            x = torch.ops.stepgraph.all_gather_columns(x, self.all_gather_ranks)
        y = self._product(x)
        if self.adapter is not None:
            y = self.adapter(x, y)
        if self.all_gather_ranks:
            return torch.ops.stepgraph.all_gather_columns(y, self.all_gather_ranks)
        return (
            torch.ops.stepgraph.all_reduce(y, self.all_reduce_ranks) if self.all_reduce_ranks else y
        )

    def keep(self, first: int, count: int, ranks: list[int]) -> None:
        """Of a head: hold only these lines."""
        self.resize(count, self.shape[1])
        self.all_gather_ranks = ranks

    def _product(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return F.linear(x, self.weight, self.bias)
        data, scales, zeros, order = self.packed.tensors()
        call = ProjectCall(
            x, data=data, scales=scales, zeros=zeros, order=order, bias=self.bias,
            platform=self.packed.platform,
        )  # fmt: skip
        return torch.ops.stepgraph.project(*call)


class MergedLinear(Linear):
    """Several of the checkpoint's projections of one input, run as one product.

    `parts` maps their names, which stand beside this layer's own, to their output sizes.
    """

    def __init__(self, inputs: int, parts: Mapping[str, int], bias: bool = False) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = dict(parts)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(x).split(list(self.parts.values()), dim=-1)

    def pieces(self, path: str) -> Iterator[WeightPart]:
        return (WeightPart(beside(path, name), lines) for name, lines in spans(self.parts))


def beside(path: str, name: str) -> str:
    return path[: path.rfind(".") + 1] + name


def spans(parts: Mapping[str, int]) -> Iterator[tuple[str, slice]]:
    start = 0
    for name, size in parts.items():
        yield name, slice(start, start := start + size)
