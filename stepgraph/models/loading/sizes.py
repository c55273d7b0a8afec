"""The size of a model's weights, once they are loaded or before that."""

import functools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import LinearBase
from stepgraph.models.quantization.loader import quantizable_layers
from stepgraph.models.quantization.method import QuantizedLinearMethod
from stepgraph.models.quantization.schemes import Scheme

_UNQUANTIZED_BITS = 16
_SAMPLE_INPUTS = 128


def weight_bytes(model: Backbone, dtype: torch.dtype) -> int:
    """A tied weight counts once. A layer that is not loaded yet counts as unquantized."""
    num_elements = sum(parameter.numel() for parameter in model.parameters())
    return num_elements * dtype.itemsize + sum(buffer.nbytes for buffer in model.buffers())


def least_weight_bytes(
    model: Backbone, dtype: torch.dtype, scheme: Scheme | None, stored_bits: Mapping[str, int]
) -> int:
    """What a model that is not loaded yet will take, with its scales and zero points.

    A layer that `stored_bits` lacks counts in the smallest of the formats that it may have.
    """
    size = weight_bytes(model, dtype)
    if scheme is None:
        return size
    for path, layer in quantizable_layers(model).items():
        methods = _possible_methods(layer, scheme, stored_bits.get(path))
        if methods:
            size += min(_quantized_bytes(method, layer.shape) for method in methods)
            size -= math.prod(layer.shape) * dtype.itemsize
    return size


def read_stored_bits(model: Backbone, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    """By layer, a weight's bits in the checkpoint. It goes by shapes, so `model` must be whole."""
    largest: dict[str, int] = {}  # of each layer's tensors, which is the one with its values
    for checkpoint_name, whole in tensors:
        for name, tensor in model.map_weights(checkpoint_name, whole):
            layer_name = name.rpartition(".")[0]
            largest[layer_name] = max(largest.get(layer_name, 0), tensor.nbytes)
    # One unquantized part makes all of a merged layer so.
    return {
        path: max(
            8 * largest.get(part.name, 0) // (part.num_rows * layer.shape[-1])
            for part in layer.weight_parts(path)
        )
        for path, layer in quantizable_layers(model).items()
    }


def _possible_methods(
    layer: LinearBase, scheme: Scheme, bits: int | None
) -> list[QuantizedLinearMethod]:
    if bits is not None and bits >= _UNQUANTIZED_BITS and not scheme.main_method.quantizes_on_load:
        return []
    if stored := [method for method in scheme.methods if method.bits == bits]:
        return stored
    is_experts = len(layer.shape) == 3
    return [method for method in scheme.methods if is_experts or not method.is_for_experts]


def _quantized_bytes(method: QuantizedLinearMethod, shape: tuple[int, ...]) -> int:
    num_groups = math.prod(method.scales_shape(shape))
    return math.prod(shape) * method.bits // 8 + num_groups * _bytes_per_group(method)


@functools.cache
def _bytes_per_group(method: QuantizedLinearMethod) -> int:
    """Of its scale and zero point, as the kernels hold them. One row of a dummy weight shows it."""
    weight = method.random_weight((1, _SAMPLE_INPUTS), torch.device("cpu"), torch.Generator())
    return sum(x.itemsize for x in (weight.scales, weight.zeros) if x is not None)
