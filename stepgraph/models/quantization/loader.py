"""Loading quantized weights into a model's linear and MoE layers, each by its linear method."""

import collections
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stepgraph.kernels.linear.weight import Weight, dequantize
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import LinearBase, WeightPart
from stepgraph.models.quantization.merging import check_can_overwrite, copy_part, merge_parts
from stepgraph.models.quantization.method import LayerTensors
from stepgraph.models.quantization.schemes import QUANT_METHODS, Scheme

logger = logging.getLogger("stepgraph")

# Of all methods, so that a layer in another layout than the config's is refused as unreadable.
_MARKER_SUFFIXES = {suffix for cls in QUANT_METHODS.values() for suffix in cls.marker_tensors}
_WEIGHT_SUFFIXES = {suffix for cls in QUANT_METHODS.values() for suffix in cls.checkpoint_tensors}

_CACHE_SCALES = {"k_scale", "v_scale", "kv_scale", "q_scale", "k_zero_point", "v_zero_point"}
_INPUT_SCALES = {"input_scale", "input_zero_point", "output_scale", "activation_scale"}
_IGNORED_SUFFIXES = {"weight_shape", *_INPUT_SCALES, *_CACHE_SCALES}
"""Activations are not quantized, and a float8 cache has no scales."""

_TensorsByLayer = dict[str, dict[str, Tensor]]
"""A checkpoint's tensors, by layer name and then by the last part of their own names."""


@dataclass(frozen=True)
class QuantizedLoader:
    """Finds a checkpoint's quantized layers, and has the scheme's linear methods load them."""

    scheme: Scheme
    device: torch.device
    platform: str

    def load(self, model: Backbone, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Load every layer that the checkpoint has quantized, and return the other tensors."""
        stored = _by_layer(tensors)
        dequantized: list[str] = []
        for path, layer in _linear_layers(model):
            parts = list(layer.weight_parts(path))
            quantizable = _is_quantizable(layer, model)
            quantized = [x for x in parts if self._is_quantized(stored[x.name], quantizable)]
            if quantizable and quantized == parts:
                self._load_layer(layer, parts, stored)
                continue
            if quantized and quantized[0].expert:
                other = next(part.name for part in parts if part not in quantized)
                raise ValueError(f"{other} is missing, or not quantized as other experts are")
            for part in quantized:
                weight = self._read(part, layer, stored[part.name])
                stored[part.name]["weight"] = dequantize(weight, torch.float32).cpu()
                if quantizable:
                    dequantized.append(part.name)
        if dequantized:
            logger.warning(
                "dequantizing %s and %d more, which run as one GEMM with unquantized layers; "
                "results do not change, but they take more memory",
                dequantized[0],
                len(dequantized) - 1,
            )
        return _by_name(stored)

    def plan_writes(
        self, parts: Mapping[str, tuple[LinearBase, WeightPart]], tensors: dict[str, Tensor]
    ) -> tuple[dict[str, Callable[[], object]], dict[str, Tensor]]:
        """`load`, for an in-place update: a write for each quantized layer, and the other tensors.

        A layer is read now to check it and again to write it, so that only one is ever held.
        """
        stored = _by_layer(tensors)
        writes: dict[str, Callable[[], object]] = {}
        for name, layer_tensors in stored.items():
            if name not in parts:
                continue
            layer, part = parts[name]
            given = layer_tensors.copy()
            if self._is_quantized(given, quantizable=layer.quantized is not None):
                weight = self._read(part, layer, layer_tensors)
                if layer.quantized is not None:
                    check_can_overwrite(weight, part, layer.quantized.as_weight())
                del weight
                writes[f"{name}.weight"] = partial(self._overwrite, part, layer, given)
            elif layer.quantized is not None and given.keys() & _WEIGHT_SUFFIXES:
                raise ValueError(
                    f"{name} is {self.scheme}; pass all its quantized tensors in one call"
                )
        return writes, _by_name(stored)

    def randomize(self, model: Backbone, generator: torch.Generator) -> None:
        """Give every layer that may be quantized a dummy weight."""
        method = self.scheme.main_method
        for path, layer in _linear_layers(model):
            if _is_quantizable(layer, model):
                method.check_inputs(path, layer.shape[-1])
                weight = method.random_weight(layer.shape, self.device, generator)
                method.install(layer, weight, self.platform)

    def _is_quantized(self, tensors: LayerTensors, quantizable: bool) -> bool:
        """Whether a checkpoint layer is quantized, or will be as it is read."""
        if quantizable and self.scheme.main_method.quantizes_on_load:
            return "weight" in tensors
        return not _MARKER_SUFFIXES.isdisjoint(tensors)

    def _load_layer(
        self, layer: LinearBase, parts: list[WeightPart], stored: _TensorsByLayer
    ) -> None:
        method = self.scheme.method_for(stored[parts[0].name])
        weights = ((part, self._read(part, layer, stored[part.name])) for part in parts)
        method.install(layer, merge_parts(weights, layer.shape), self.platform)

    def _overwrite(self, part: WeightPart, layer: LinearBase, stored: dict[str, Tensor]) -> None:
        weight = self._read(part, layer, stored.copy())
        if layer.quantized is None:
            part.of(layer.weight).copy_(dequantize(weight, torch.float32))
        else:
            copy_part(weight, part, layer.quantized.as_weight())

    def _read(self, part: WeightPart, layer: LinearBase, stored: dict[str, Tensor]) -> Weight:
        """Convert one checkpoint layer. The tensors that it reads are removed from `stored`."""
        tensors = {
            name: stored.pop(name).to(self.device) for name in _WEIGHT_SUFFIXES & stored.keys()
        }
        if layer.transposed and "weight" in tensors:
            tensors["weight"] = tensors["weight"].t()
        if layer.bias is None and "bias" in stored and not stored["bias"].any():
            del stored["bias"]  # AutoGPTQ gives every layer one
        method = self.scheme.method_for(tensors)
        try:
            weight = method.load(tensors, part.num_rows, layer.shape[-1])
        except torch.OutOfMemoryError:
            raise
        except (KeyError, ValueError, RuntimeError, IndexError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read {part.name} as {self.scheme}: {cause}") from error
        method.check_inputs(part.name, weight.in_features)
        return weight


def count_quantizable_elements(model: Backbone) -> int:
    layers = [layer for _, layer in _linear_layers(model) if _is_quantizable(layer, model)]
    return sum(layer.weight.numel() for layer in layers)


def _linear_layers(model: Backbone) -> list[tuple[str, LinearBase]]:
    return [(path, x) for path, x in model.named_modules() if isinstance(x, LinearBase)]


def _is_quantizable(layer: LinearBase, model: Backbone) -> bool:
    return layer.packable and layer is not model.get_lm_head()


def _by_layer(tensors: dict[str, Tensor]) -> _TensorsByLayer:
    stored: _TensorsByLayer = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        layer, _, suffix = name.rpartition(".")
        if name.endswith("act.scales"):
            raise ValueError(f"AWQ with scaled activations ({name}) is not supported")
        if suffix not in _IGNORED_SUFFIXES:
            stored[layer][suffix] = tensor
    return stored


def _by_name(stored: _TensorsByLayer) -> dict[str, Tensor]:
    return {
        f"{layer}.{suffix}".lstrip("."): tensor
        for layer, suffixes in stored.items()
        for suffix, tensor in suffixes.items()
    }
