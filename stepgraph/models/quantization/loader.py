"""Loading quantized weights into a model's linear and MoE layers, each by its linear method."""

import collections
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.linear.quantize_reference import (
    MAX_VALUES,
    PER_BLOCK,
    PER_GROUP,
    SCALE_BLOCK,
    STATIC,
)
from stepgraph.kernels.linear.weight import Weight, dequantize
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import LinearBase, QuantizedWeight, WeightPart
from stepgraph.models.loading.mapped import release
from stepgraph.models.quantization.compressed_tensors import CompressedTensorsPackedLinearMethod
from stepgraph.models.quantization.fp8 import Fp8LinearMethod
from stepgraph.models.quantization.gptq import GptqLinearMethod
from stepgraph.models.quantization.input_scales import (
    INPUT_TENSORS,
    check_block_scales,
    read_static_scales,
    starts_on_blocks,
)
from stepgraph.models.quantization.merging import check_can_overwrite, copy_part, merge_parts
from stepgraph.models.quantization.method import LayerTensors, QuantizedLinearMethod
from stepgraph.models.quantization.schemes import WEIGHT_ONLY_ADVICE, Scheme

logger = logging.getLogger("stepgraph")

# These have the tensors of all layouts, so that a layer in another layout than the config's is
# refused as unreadable.
_LAYOUTS = (CompressedTensorsPackedLinearMethod, Fp8LinearMethod, GptqLinearMethod)
_MARKER_SUFFIXES = {suffix for cls in _LAYOUTS for suffix in cls.marker_tensors}
_WEIGHT_SUFFIXES = {suffix for cls in _LAYOUTS for suffix in cls.checkpoint_tensors}
_IGNORED_SUFFIXES = {"weight_shape", "output_scale", "output_zero_point"}
"""A config with output activations runs only weight-only."""
_MAX_DUMMY_INPUT = 16.0
"""The range of a dummy static scale. Dummy weights give activations of about 1."""

_TensorsByLayer = dict[str, dict[str, Tensor]]
"""A checkpoint's tensors, by layer name and then by the last part of their own names."""


class _StoredLayer(NamedTuple):
    """One of the checkpoint's quantized layers, and the rows that it fills."""

    part: WeightPart
    method: QuantizedLinearMethod
    tensors: LayerTensors


@dataclass(frozen=True)
class QuantizedLoader:
    """Finds a checkpoint's quantized layers, and has the scheme's linear methods load them.

    Tensors come by their names in the model. `checkpoint_names` gives their names in the
    checkpoint, which a config's targets refer to.
    """

    scheme: Scheme
    device: torch.device
    platform: str

    def load(
        self, model: Backbone, groups: Iterable[tuple[dict[str, Tensor], Mapping[str, str]]]
    ) -> dict[str, Tensor]:
        """Load every layer that the checkpoint has quantized, and return the other tensors.

        A group is tensors and their `checkpoint_names`, and has all or none of a layer's. Only one
        group is held at a time.
        """
        layer_of_part = {
            part.name: (path, layer)
            for path, layer in _linear_layers(model)
            for part in layer.weight_parts(path)
        }
        others: dict[str, Tensor] = {}
        dequantized: list[str] = []
        for tensors, checkpoint_names in groups:
            stored = _by_layer(tensors)
            layers = dict(layer_of_part[name] for name in stored if name in layer_of_part)
            dequantized += self._load_layers(model, layers, stored, checkpoint_names)
            others |= _by_name(stored)
        if dequantized:
            logger.warning(
                "dequantizing %s and %d more, which run as one GEMM with unquantized layers; "
                "they take more memory, and their inputs are not quantized",
                dequantized[0],
                len(dequantized) - 1,
            )
        return others

    def plan_writes(
        self,
        parts: Mapping[str, tuple[LinearBase, WeightPart]],
        tensors: dict[str, Tensor],
        checkpoint_names: Mapping[str, str],
        is_whole: bool,
    ) -> tuple[dict[str, Callable[[], object]], dict[str, Tensor]]:
        """`load`, for an in-place update: a write for each quantized layer, and the other tensors.

        A layer is read now to check it and again to write it, so that only one is ever held.
        """
        stored = _by_layer(tensors)
        sources: dict[LinearBase, list[_StoredLayer]] = collections.defaultdict(list)
        for name, layer_tensors in stored.items():
            if name not in parts:
                continue
            layer, part = parts[name]
            held = layer.quantized
            if self._is_quantized(layer_tensors, quantizable=held is not None):
                source = self._take(part, layer, layer_tensors, checkpoint_names)
                self._check_update(source, layer)
                sources[layer].append(source)
            elif held is not None and layer_tensors.keys() & _suffixes_read_by(held):
                raise ValueError(
                    f"{name} is {self.scheme}; pass all its quantized tensors in one call"
                )
        writes: dict[str, Callable[[], object]] = {}
        for layer, given in sources.items():
            scales = _updated_static_scales(layer, given, is_whole)
            for source in given:
                name = source.part.name
                writes[f"{name}.weight"] = partial(self._overwrite, source, layer, scales.get(name))
        return writes, _by_name(stored)

    def randomize(self, model: Backbone, generator: torch.Generator) -> None:
        """Give every layer that may be quantized a dummy weight."""
        for path, layer in _linear_layers(model):
            method = self.scheme.expected_method(layer)
            if method is None or not _is_quantizable(layer, model):
                continue
            method.check_inputs(path, layer.shape[-1])
            weight = method.random_weight(layer.shape, self.device, generator)
            parts = list(layer.weight_parts(path))
            held = QuantizedWeight(
                weight, self.platform, _input_scheme(method, weight, parts, model)
            )
            if held.input_scheme == STATIC:
                scale = _MAX_DUMMY_INPUT / MAX_VALUES[weight.format]
                held.set_input_scales({part.name: scale for part in parts})
            method.install(layer, held)

    def _load_layers(
        self,
        model: Backbone,
        layers: Mapping[str, LinearBase],
        stored: _TensorsByLayer,
        checkpoint_names: Mapping[str, str],
    ) -> list[str]:
        """Take their quantized tensors out of `stored`. Returns the parts that it dequantized."""
        dequantized = []
        for path, layer in layers.items():
            parts = list(layer.weight_parts(path))
            quantizable = _is_quantizable(layer, model)
            quantized = [x for x in parts if self._is_quantized(stored[x.name], quantizable)]
            sources = [self._take(x, layer, stored[x.name], checkpoint_names) for x in quantized]
            if quantizable and quantized == parts:
                self._load_layer(model, layer, sources)
                continue
            if quantized and quantized[0].expert:
                other = next(part.name for part in parts if part not in quantized)
                raise ValueError(f"{other} is missing, or not quantized as other experts are")
            for source in sources:
                weight = self._read(source, layer)
                stored[source.part.name]["weight"] = dequantize(weight, torch.float32).cpu()
                if quantizable:
                    dequantized.append(source.part.name)
        return dequantized

    def _is_quantized(self, tensors: LayerTensors, quantizable: bool) -> bool:
        """Whether a checkpoint layer is quantized, or will be as it is read."""
        if quantizable and self.scheme.main_method.quantizes_on_load:
            return "weight" in tensors
        markers = _MARKER_SUFFIXES & tensors.keys()
        if markers == {"scale"}:  # a layer in floats may have a parameter of that name
            return "weight" in tensors and tensors["weight"].itemsize == 1
        return bool(markers)

    def _take(
        self,
        part: WeightPart,
        layer: LinearBase,
        stored: dict[str, Tensor],
        checkpoint_names: Mapping[str, str],
    ) -> _StoredLayer:
        """Remove a quantized layer's tensors from `stored`, and find its method."""
        suffixes = sorted(stored.keys() & (_WEIGHT_SUFFIXES | INPUT_TENSORS))
        tensors = {suffix: stored.pop(suffix) for suffix in suffixes}
        if layer.transposed and "weight" in tensors:
            tensors["weight"] = tensors["weight"].t()
        if layer.bias is None and "bias" in stored and not stored["bias"].any():
            del stored["bias"]  # AutoGPTQ gives every layer one
        checkpoint_layer = checkpoint_names[f"{part.name}.{suffixes[0]}"].rpartition(".")[0]
        return _StoredLayer(part, self.scheme.method_for(checkpoint_layer, tensors), tensors)

    def _load_layer(self, model: Backbone, layer: LinearBase, sources: list[_StoredLayer]) -> None:
        first = sources[0]
        for source in sources:
            _require_same_inputs(source, first.method, "the layers that it runs with as one GEMM")
        weight = merge_parts(((x.part, self._read(x, layer)) for x in sources), layer.shape)
        parts = [source.part for source in sources]
        held = QuantizedWeight(
            weight, self.platform, _input_scheme(first.method, weight, parts, model)
        )
        if held.input_scheme == STATIC:
            held.set_input_scales(read_static_scales([(x.part, x.tensors) for x in sources], {}))
        elif held.input_scheme == PER_BLOCK:
            check_block_scales(f"{first.part.name} or a layer merged with it", weight)
        first.method.install(layer, held)

    def _check_update(self, source: _StoredLayer, layer: LinearBase) -> None:
        weight = self._read(source, layer)
        held = layer.quantized
        if held is None:
            return
        assert isinstance(layer.linear_method, QuantizedLinearMethod)
        _require_same_inputs(source, layer.linear_method, "the loaded layer")
        check_can_overwrite(weight, source.part, held.as_weight())
        if held.input_scheme == PER_BLOCK:
            check_block_scales(source.part.name, weight)

    def _overwrite(self, source: _StoredLayer, layer: LinearBase, scale: float | None) -> None:
        weight = self._read(source, layer)
        held = layer.quantized
        if held is None:
            source.part.of(layer.weight).copy_(dequantize(weight, torch.float32))
            return
        copy_part(weight, source.part, held.as_weight())
        if scale is not None:
            held.set_input_scales({source.part.name: scale})

    def _read(self, source: _StoredLayer, layer: LinearBase) -> Weight:
        """Convert one checkpoint layer, on the device."""
        part, method, stored = source
        tensors = {}
        for name in _WEIGHT_SUFFIXES & stored.keys():
            # On the CPU, `to` would return the mapped tensor, whose pages would then stay.
            tensors[name] = stored[name].to(self.device, copy=stored[name].is_cpu)
            release(stored[name])
        try:
            weight = method.load(tensors, part.num_rows, layer.shape[-1])
        except torch.OutOfMemoryError:
            raise
        except (KeyError, ValueError, RuntimeError, IndexError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read {part.name} as {self.scheme}: {cause}") from error
        method.check_inputs(part.name, weight.in_features)
        return weight


def _input_scheme(
    method: QuantizedLinearMethod, weight: Weight, parts: list[WeightPart], model: Backbone
) -> str:
    """The method's, or `PER_BLOCK` where the layer's rows keep the checkpoint's blocks aligned."""
    has_blocks = (
        method.input_scheme == PER_GROUP
        and method.block_height % SCALE_BLOCK == 0
        and method.group_size == weight.group_size == SCALE_BLOCK
    )
    shards = model.shard.layer_shards
    if has_blocks and all(starts_on_blocks(part, shards.get(part.name)) for part in parts):
        return PER_BLOCK
    return method.input_scheme


def _require_same_inputs(source: _StoredLayer, other: QuantizedLinearMethod, others: str) -> None:
    if source.method.input_scheme != other.input_scheme:
        raise ValueError(
            f"{source.part.name} differs in its input_activations from {others}; "
            f"{WEIGHT_ONLY_ADVICE}"
        )


def _updated_static_scales(
    layer: LinearBase, given: list[_StoredLayer], is_whole: bool
) -> dict[str, float]:
    """By part. It is empty unless the layer has static scales."""
    held = layer.quantized
    if held is None or held.input_scheme != STATIC:
        return {}
    current = {} if is_whole else held.input_scale_of_part
    return read_static_scales([(x.part, x.tensors) for x in given], current)


def _suffixes_read_by(held: QuantizedWeight) -> set[str]:
    return _WEIGHT_SUFFIXES | INPUT_TENSORS if held.input_scheme == STATIC else _WEIGHT_SUFFIXES


def has_quantized_layers(model: Backbone) -> bool:
    return any(layer.quantized is not None for _, layer in _linear_layers(model))


def quantizable_layers(model: Backbone) -> dict[str, LinearBase]:
    return {path: x for path, x in _linear_layers(model) if _is_quantizable(x, model)}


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
    """Without the input scales that are left, which are of layers whose inputs stay unquantized."""
    return {
        f"{layer}.{suffix}".lstrip("."): tensor
        for layer, suffixes in stored.items()
        for suffix, tensor in suffixes.items()
        if suffix not in INPUT_TENSORS
    }
