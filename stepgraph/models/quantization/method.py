"""The base class of the linear methods for quantized weights.

Each layout that checkpoints store weights in has a subclass, as in `fp8.py` and `awq.py`.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.ops import Epilogue, ProjectCall, WeightArguments
from stepgraph.kernels.linear.weight import INT4_PACK_SIZE, QUANTIZED_BITS, Weight
from stepgraph.kernels.op_arguments import pack
from stepgraph.models.layers.linear import LinearBase, LinearMethod, QuantizedWeight

ConfigFields = Mapping[str, Any]
"""A `quantization_config` of config.json, or a part of one."""
LayerTensors = Mapping[str, Tensor]
"""One checkpoint layer's tensors, by the last part of their names."""


@dataclass(frozen=True)
class QuantizedLinearMethod(LinearMethod):
    """Creates, loads, shards and applies the weights of one format, from one checkpoint layout.

    The fields are what the config says. A loaded layer's groups follow its own tensors, so
    `group_size` serves where there are no tensors yet: for dummy weights and for sharding.
    """

    marker_tensors: ClassVar[frozenset[str]]
    """Any of these among a checkpoint layer's tensors shows that the layer is quantized."""
    quantizes_on_load: ClassVar[bool] = False
    """The checkpoint is unquantized, and `read` quantizes it."""
    is_for_experts: ClassVar[bool] = False
    """Checkpoints use it for routed experts alone, and so do dummy weights."""

    weight_format: str
    group_size: int | None = None
    """Inputs that share a scale. None means a whole row."""
    block_height: int = 1
    """Rows that share a group's scale."""
    input_scheme: str = ""
    """For W8A8: `PER_TOKEN`, `PER_GROUP` or `STATIC`. Loading finds the layers for `PER_BLOCK`."""
    input_refusal: str = ""
    """Why activations cannot be quantized as the config says. The weights can run without."""
    targets: tuple[str, ...] = ()
    """Its layers, as compressed-tensors names them: by name, by "re:" and a regex, or by class."""

    @abstractmethod
    def read(self, tensors: LayerTensors) -> Weight:
        """Convert one checkpoint layer to the layout that the kernels use."""

    @abstractmethod
    def random_weight(
        self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator
    ) -> Weight:
        """A dummy weight for a layer of shape [..., outputs, inputs]."""

    @property
    def bits(self) -> int:
        return QUANTIZED_BITS[self.weight_format]

    @property
    def input_alignment(self) -> int:
        """The kernels read a row in vectors of 16 bytes."""
        return 128 // self.bits

    def accepts(self, tensors: LayerTensors) -> bool:
        """Whether a quantized layer is in this method's format. It matters if formats are mixed."""
        return True

    def load(self, tensors: LayerTensors, num_rows: int, num_inputs: int) -> Weight:
        """`read`, and a check that the result fits a layer of this size."""
        weight = self.read(tensors)
        shape = [weight.num_rows, weight.in_features]
        if weight.data.ndim != 2 or shape != [num_rows, num_inputs]:
            raise ValueError(f"it has shape {shape}, not {[num_rows, num_inputs]}")
        groups_shape = (num_rows, cdiv(num_inputs, weight.group_size))
        fit = all(x is None or x.shape == groups_shape for x in (weight.scales, weight.zeros))
        if not fit or weight.group_size < min(INT4_PACK_SIZE, num_inputs):
            raise ValueError(
                f"its scales are not for groups of a power of two from {INT4_PACK_SIZE}"
            )
        if self.input_scheme and not (weight.zeros is None and weight.order is None):
            raise ValueError("it has zero points or an activation order, which W8A8 cannot have")
        return weight

    def check_inputs(self, name: str, num_inputs: int) -> None:
        if num_inputs % self.input_alignment:
            raise ValueError(
                f"{name} has {num_inputs} inputs; at {self.bits} bits it needs a multiple of "
                f"{self.input_alignment}"
            )

    def install(self, layer: LinearBase, quantized: QuantizedWeight) -> None:
        """Make `layer` hold `quantized` in place of its weight, and run by this method."""
        layer.register_parameter("weight", None)
        layer.quantized = quantized
        layer.linear_method = self

    def can_shard_inputs(self, num_inputs: int, num_ranks: int) -> bool:
        """False if that would split a group, or one of the kernels' vectors."""
        alignment = max(self.group_size or 1, self.input_alignment)
        return num_inputs % (num_ranks * alignment) == 0

    def weight_arguments(self, layer: LinearBase) -> WeightArguments:
        held: Any = layer.quantized
        return WeightArguments(
            self.weight_format,
            held.data,
            held.scales,
            held.zeros,
            held.order,
            held.input_scheme,
            held.input_scale,
        )

    def apply(self, layer: LinearBase, x: Tensor) -> Tensor:
        held: Any = layer.quantized
        weight = self.weight_arguments(layer)
        call = ProjectCall(x, weight, Epilogue(layer.bias), held.platform)
        return torch.ops.stepgraph.project(*pack(call))

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """[..., outputs, groups], for a layer of shape [..., outputs, inputs]."""
        *leading, num_inputs = shape
        return (*leading, cdiv(num_inputs, self.group_size or num_inputs))
