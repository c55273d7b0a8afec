"""Linear layers. Loading a quantized checkpoint replaces `weight` with `packed`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels.linear.ops import ProjectCall
from stepgraph.kernels.linear.weight import Weight


def unloaded(*shape: int) -> nn.Parameter:
    """A parameter on the meta device, which loading replaces."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class WeightPart(NamedTuple):
    """One of the checkpoint's layers, and the rows of our weight that it fills."""

    name: str
    lines: slice
    expert: tuple[int, ...] = ()

    def of(self, whole: Tensor) -> Tensor:
        return whole[self.expert][self.lines]


class QuantizedWeight(nn.Module):
    """Owns a quantized weight's tensors: data, scales, zero points and activation order."""

    def __init__(self, weight: Weight, platform: str) -> None:
        super().__init__()
        self.platform = platform
        for name, tensor in weight._asdict().items():
            self.register_buffer(name, tensor, persistent=False)

    def tensors(self) -> tuple[Any, Any, Any, Any]:
        return self.data, self.scales, self.zeros, self.order


class Matrix(nn.Module):
    """Owns a weight [..., outputs, inputs], quantized or not, and its bias."""

    weight: Tensor
    packed: QuantizedWeight | None
    bias: Tensor | None

    transposed = False
    """Whether the checkpoint holds the weight as [inputs, outputs]."""
    packable = True
    """If not, it is never quantized, and is dequantized on loading if the checkpoint's is."""

    def __init__(self, *shape: int, bias: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.weight = unloaded(*shape)
        self.packed = None
        self.bias = unloaded(*shape[:-1]) if bias else None

    def resize(self, *shape: int) -> None:
        """Change the shape to that of this rank's shard. Call it before loading."""
        self.shape = shape
        self.weight = unloaded(*shape)
        self.bias = None if self.bias is None else unloaded(*shape[:-1])

    def weight_parts(self, path: str) -> Iterator[WeightPart]:
        yield WeightPart(path, slice(0, self.shape[0]))


class Linear(Matrix):
    """A linear layer. `packable` says whether its weight may be quantized."""

    adapter: Any
    """Adds the LoRA term. It is set only in the model's LoRA variant."""
    supports_lora = True
    """Whether LoRA may target it. False if its weight is read directly, or it must be exact."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,
        packable: bool = True,
    ) -> None:
        super().__init__(outputs, inputs, bias=bias)
        self.transposed = transposed
        self.packable = packable
        self.adapter = None
        self.outputs = outputs
        """The whole layer's output size, also when it is sharded."""
        self.all_reduce_ranks: list[int] = []
        """The ranks across which its input channels are sharded."""
        self.all_gather_ranks: list[int] = []
        """The ranks across which its output channels are sharded, if it gathers them."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2 and (self.packed is not None or self.adapter is not None):
            return Linear.forward(self, x.reshape(-1, self.shape[1])).view(*x.shape[:-1], -1)
        if self.all_gather_ranks:
            x = torch.ops.stepgraph.all_gather_columns(x, self.all_gather_ranks)
        y = self._matmul(x)
        if self.adapter is not None:
            y = self.adapter(x, y)
        if self.all_gather_ranks:
            return torch.ops.stepgraph.all_gather_columns(y, self.all_gather_ranks)
        if self.all_reduce_ranks:
            return torch.ops.stepgraph.all_reduce(y, self.all_reduce_ranks)
        return y

    def keep_shard(self, first: int, count: int, ranks: list[int]) -> None:
        """For `lm_head`: hold only `count` rows. The vocabulary is sharded across `ranks`."""
        self.resize(count, self.shape[1])
        self.all_gather_ranks = ranks

    def _matmul(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return F.linear(x, self.weight, self.bias)
        data, scales, zeros, order = self.packed.tensors()
        call = ProjectCall(
            x,
            data=data,
            scales=scales,
            zeros=zeros,
            order=order,
            bias=self.bias,
            platform=self.packed.platform,
        )
        return torch.ops.stepgraph.project(*call)


class MergedLinear(Linear):
    """Several of the checkpoint's projections of one input, run as one GEMM.

    `parts` maps their names, which are siblings of this layer's name, to their output sizes.
    """

    def __init__(self, inputs: int, parts: Mapping[str, int], bias: bool = False) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = dict(parts)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(x).split(list(self.parts.values()), dim=-1)

    def weight_parts(self, path: str) -> Iterator[WeightPart]:
        for name, rows in row_ranges(self.parts):
            yield WeightPart(sibling_path(path, name), rows)


def sibling_path(path: str, name: str) -> str:
    """`path` with its last component replaced by `name`."""
    return path[: path.rfind(".") + 1] + name


def row_ranges(parts: Mapping[str, int]) -> Iterator[tuple[str, slice]]:
    """Each part's name, and its rows in the merged weight."""
    start = 0
    for name, size in parts.items():
        yield name, slice(start, start + size)
        start += size
