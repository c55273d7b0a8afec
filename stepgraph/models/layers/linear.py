"""Linear layers, and the linear methods through which they hold and apply their weights.

A layer starts with the unquantized method. Loading a quantized checkpoint gives it one of those in
models/quantization/, and replaces its `weight` with `quantized`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.kernels import collectives  # noqa: F401  (defines the operations)
from stepgraph.kernels.linear.ops import WeightArguments
from stepgraph.kernels.linear.weight import UNQUANTIZED, Weight
from stepgraph.models.sharding.layer_shard import LayerShard, shard_bias, shard_weight


def meta_parameter(*shape: int) -> nn.Parameter:
    """A parameter on the meta device, which loading replaces."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def meta_float32(*shape: int) -> Tensor:
    """For a buffer that loading fills, and that stays in float32 whatever the model's dtype."""
    return torch.empty(shape, dtype=torch.float32, device="meta")


class LinearMethod(ABC):
    """How a layer's weight is stored, sharded and applied. It holds no tensors itself."""

    checkpoint_tensors: ClassVar[Mapping[str, Callable[[LayerShard, Tensor], Tensor]]]
    """The tensors that a checkpoint has for a layer, each with the function that shards it."""

    @abstractmethod
    def apply(self, layer: "LinearBase", x: Tensor) -> Tensor:
        """`x @ weight.T + bias`."""

    @abstractmethod
    def weight_arguments(self, layer: "LinearBase") -> WeightArguments:
        """The layer's weight as an operation takes it."""

    def can_shard_inputs(self, num_inputs: int, num_ranks: int) -> bool:
        """Whether the format allows a layer to be row-parallel."""
        return True

    def shard(self, layer_shard: LayerShard, suffix: str, tensor: Tensor) -> Tensor:
        """This rank's part of a layer's checkpoint tensor, such as its "weight" or "scales"."""
        if suffix not in self.checkpoint_tensors:
            return tensor
        return self.checkpoint_tensors[suffix](layer_shard, tensor)


class UnquantizedLinearMethod(LinearMethod):
    """For a weight in the model's dtype. It is an ordinary parameter, and is loaded as one."""

    checkpoint_tensors: ClassVar = {"weight": shard_weight, "bias": shard_bias}

    def apply(self, layer: "LinearBase", x: Tensor) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def weight_arguments(self, layer: "LinearBase") -> WeightArguments:
        return WeightArguments(UNQUANTIZED, layer.weight)


UNQUANTIZED_METHOD = UnquantizedLinearMethod()


class WeightPart(NamedTuple):
    """One of the checkpoint's layers, and the rows of our weight that it fills."""

    name: str
    rows: slice
    expert: tuple[int, ...] = ()  # its index among a stack of experts, or () for no stack

    @property
    def num_rows(self) -> int:
        return self.rows.stop - self.rows.start

    def of(self, whole: Tensor) -> Tensor:
        return whole[self.expert][self.rows]


class QuantizedWeight(nn.Module):
    """Owns the tensors of a quantized `Weight` as buffers, and W8A8's settings for its input."""

    data: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None
    input_scale: Tensor | None  # [1] float32, for the static scheme

    def __init__(self, weight: Weight, platform: str, input_scheme: str = "") -> None:
        super().__init__()
        self.platform = platform
        self.input_scheme = input_scheme
        self._weight_class = type(weight)
        for name, tensor in weight._asdict().items():
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("input_scale", None, persistent=False)
        self.input_scale_of_part: dict[str, float] = {}

    def set_input_scales(self, scale_of_part: Mapping[str, float]) -> None:
        """Set the static scales of some parts. All share one input, which gets the largest."""
        if self.input_scale is None:
            self.input_scale = self.data.new_empty(1, dtype=torch.float32)
        self.input_scale_of_part.update(scale_of_part)
        if largest := max(self.input_scale_of_part.values()):  # an uncalibrated expert has 0
            self.input_scale.fill_(largest)

    def as_weight(self) -> Weight:
        return self._weight_class(self.data, self.scales, self.zeros, self.order)


class LinearBase(nn.Module):
    """Owns a weight [..., outputs, inputs], its bias, and the linear method that applies them."""

    weight: Tensor  # None once `quantized` is set
    quantized: QuantizedWeight | None
    bias: Tensor | None

    transposed = False
    """Whether the checkpoint holds the weight as [inputs, outputs]."""
    packable = True
    """If not, it is never quantized, and is dequantized on loading if the checkpoint's is."""

    def __init__(self, *shape: int, bias: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.linear_method: LinearMethod = UNQUANTIZED_METHOD
        self.weight = meta_parameter(*shape)
        self.quantized = None
        self.bias = meta_parameter(*shape[:-1]) if bias else None

    def resize(self, *shape: int) -> None:
        """Change the shape to that of this rank's shard. Call it before loading."""
        self.shape = shape
        self.weight = meta_parameter(*shape)
        self.bias = None if self.bias is None else meta_parameter(*shape[:-1])

    def weight_parts(self, path: str) -> Iterator[WeightPart]:
        """The checkpoint's layers that fill this one, whose name in the model is `path`."""
        yield WeightPart(path, slice(0, self.shape[0]))


class Linear(LinearBase):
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
        if x.ndim != 2 and (self.quantized is not None or self.adapter is not None):
            return Linear.forward(self, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        if self.all_gather_ranks:
            x = torch.ops.stepgraph.all_gather_columns(x, self.all_gather_ranks)
        y = self.linear_method.apply(self, x)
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
