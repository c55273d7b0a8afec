"""Loading quantized weights into a model's linear and MoE layers."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stepgraph.kernels.linear.weight import INT4_PACK_SIZE, SYMMETRIC_ZERO, Weight, dequantize
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import Matrix, QuantizedWeight, WeightPart
from stepgraph.models.quantization.formats import FLOAT8
from stepgraph.models.quantization.schemes import Scheme

logger = logging.getLogger("stepgraph")

_QUANTIZED_SUFFIXES = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv"}
_WEIGHT_SUFFIXES = {
    *_QUANTIZED_SUFFIXES,
    "weight",
    "qzeros",
    "scales",
    "g_idx",
    "weight_g_idx",
    "weight_zero_point",
}
_CACHE_SCALES = {"k_scale", "v_scale", "kv_scale", "q_scale", "k_zero_point", "v_zero_point"}
_INPUT_SCALES = {"input_scale", "input_zero_point", "output_scale", "activation_scale"}
_IGNORED_SUFFIXES = {"weight_shape", *_INPUT_SCALES, *_CACHE_SCALES}
"""Activations are not quantized, and a float8 cache has no scales."""


@dataclass(frozen=True)
class QuantizedLoader:
    """Converts a checkpoint's quantized layers to the kernels' format, and installs them."""

    scheme: Scheme
    device: torch.device
    platform: str

    def load(self, model: Backbone, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Load every layer that the checkpoint has quantized, and return the other tensors."""
        stored = _by_layer(tensors)
        dequantized: list[str] = []
        for path, matrix in _matrices(model):
            pieces = list(matrix.weight_parts(path))
            quantizable = _is_quantizable(matrix, model)
            suffixes = (
                {"weight"} if self.scheme.quantize_on_load and quantizable else _QUANTIZED_SUFFIXES
            )
            quantized = [piece for piece in pieces if suffixes & stored[piece.name].keys()]
            weights = ((x, self._read(x, matrix, stored[x.name])) for x in quantized)
            if quantizable and quantized == pieces:
                self._install(matrix, _merge_parts(weights, matrix.shape))
            elif quantized and quantized[0].expert:
                other = next(piece.name for piece in pieces if piece not in quantized)
                raise ValueError(f"{other} is missing, or not quantized as other experts are")
            else:
                for piece, weight in weights:
                    stored[piece.name]["weight"] = dequantize(weight, torch.float32).cpu()
                    if quantizable:
                        dequantized.append(piece.name)
        if dequantized:
            logger.warning(
                "dequantizing %s and %d more, which run as one GEMM with unquantized layers; "
                "results do not change, but they take more memory",
                dequantized[0],
                len(dequantized) - 1,
            )
        return _by_name(stored)

    def plan_writes(
        self, pieces: Mapping[str, tuple[Matrix, WeightPart]], tensors: dict[str, Tensor]
    ) -> tuple[dict[str, Callable[[], object]], dict[str, Tensor]]:
        """`load`, for an in-place update: a write for each quantized layer, and the other tensors.

        A layer is read now to check it and again to write it, so that only one is ever held.
        """
        stored = _by_layer(tensors)
        writes: dict[str, Callable[[], object]] = {}
        for name in [name for name in stored if name in pieces]:
            matrix, piece = pieces[name]
            given = stored[name].copy()
            if given.keys() & (
                {"weight"}
                if self.scheme.quantize_on_load and matrix.packed
                else _QUANTIZED_SUFFIXES
            ):
                _check_same_layout(self._read(piece, matrix, stored[name]), piece, matrix)
                writes[f"{name}.weight"] = partial(self._overwrite, piece, matrix, given)
            elif matrix.packed and given.keys() & _WEIGHT_SUFFIXES:
                raise ValueError(
                    f"{name} is {self.scheme}; pass all its quantized tensors in one call"
                )
        return writes, _by_name(stored)

    def _overwrite(self, piece: WeightPart, matrix: Matrix, stored: dict[str, Tensor]) -> None:
        weight = self._read(piece, matrix, stored.copy())
        if matrix.packed:
            _copy_piece(weight, piece, matrix.packed.tensors())
        else:
            piece.of(matrix.weight).copy_(dequantize(weight, torch.float32))

    def randomize(self, model: Backbone, generator: torch.Generator) -> None:
        for path, matrix in _matrices(model):
            if _is_quantizable(matrix, model):
                *leading, inputs = matrix.shape
                _check_inputs(path, inputs, self.scheme.bits)
                groups = (*leading, -(-inputs // (self.scheme.group_size or inputs)))
                self._install(matrix, self._random(matrix.shape, groups, generator))

    def _random(
        self, shape: tuple[int, ...], groups: tuple[int, ...], generator: torch.Generator
    ) -> Weight:
        if self.scheme.bits == 8:
            values = torch.empty(shape, dtype=torch.float16, device=self.device)
            data = values.normal_(generator=generator).to(FLOAT8)
            return Weight(data, values.new_full(groups, 0.02, dtype=torch.float32))
        data = torch.empty((*shape[:-1], shape[-1] // 8), dtype=torch.int32, device=self.device)
        zeros = (
            data.new_full(groups, SYMMETRIC_ZERO, dtype=torch.uint8) if self.scheme.zeros else None
        )
        scales = data.new_empty(groups, dtype=torch.float16).normal_(0, 0.004, generator=generator)
        return Weight(data.random_(-(2**31), 2**31, generator=generator), scales, zeros)

    def _read(self, piece: WeightPart, matrix: Matrix, stored: dict[str, Tensor]) -> Weight:
        """Convert one checkpoint layer. The tensors that it reads are removed from `stored`."""
        tensors = {
            name: stored.pop(name).to(self.device) for name in _WEIGHT_SUFFIXES & stored.keys()
        }
        if matrix.transposed and "weight" in tensors:
            tensors["weight"] = tensors["weight"].t()
        if matrix.bias is None and "bias" in stored and not stored["bias"].any():
            del stored["bias"]  # AutoGPTQ gives every layer one
        try:
            if self.scheme.quantize_on_load and tensors["weight"].itemsize < 2:
                raise ValueError("it is quantized already, and config.json does not say how")
            weight = self.scheme.read(tensors)
            _check_shapes(weight, piece.lines.stop - piece.lines.start, matrix.shape[-1])
        except (KeyError, ValueError, RuntimeError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read {piece.name} as {self.scheme}: {cause}") from error
        _check_inputs(piece.name, weight.in_features, weight.bits)
        return weight

    def _install(self, matrix: Matrix, weight: Weight) -> None:
        matrix.register_parameter("weight", None)
        matrix.packed = QuantizedWeight(weight, self.platform)


def _by_layer(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    stored: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        layer, _, suffix = name.rpartition(".")
        if name.endswith("act.scales"):
            raise ValueError(f"AWQ with scaled activations ({name}) is not supported")
        if suffix not in _IGNORED_SUFFIXES:
            stored[layer][suffix] = tensor
    return stored


def _by_name(stored: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        f"{layer}.{suffix}".lstrip("."): tensor
        for layer, suffixes in stored.items()
        for suffix, tensor in suffixes.items()
    }


def count_quantizable_elements(model: Backbone) -> int:
    return sum(x.weight.numel() for _, x in _matrices(model) if _is_quantizable(x, model))


def _matrices(model: Backbone) -> list[tuple[str, Matrix]]:
    return [(path, module) for path, module in model.named_modules() if isinstance(module, Matrix)]


def _is_quantizable(matrix: Matrix, model: Backbone) -> bool:
    return matrix.packable and matrix is not model.get_lm_head()


def _merge_parts(pieces: Iterator[tuple[WeightPart, Weight]], shape: tuple[int, ...]) -> Weight:
    """Merge the parts into one weight. Each is copied as it comes, to bound peak memory."""
    first = next(pieces)
    data, scales, zeros = (
        x if x is None else x.new_empty((*shape[:-1], x.shape[1])) for x in first[1][:3]
    )
    orders: dict[tuple[int, ...], Tensor] = {}
    identity = torch.arange(shape[-1], dtype=torch.int32, device=first[1].data.device)
    for piece, weight in itertools.chain([first], pieces):
        order = identity if weight.order is None else weight.order
        shared = orders.setdefault(piece.expert, order)
        if _layout(weight) != _layout(first[1]) or not (
            shared is order or torch.equal(shared, order)
        ):
            raise ValueError(
                f"{piece.name} differs in its bits, groups or activation order from the layers "
                "that it runs with as one GEMM"
            )
        _copy_piece(weight, piece, (data, scales, zeros))
    assert data is not None
    if all(order is identity for order in orders.values()):
        return Weight(data, scales, zeros)
    return Weight(data, scales, zeros, torch.stack(list(orders.values())).view(*shape[:-2], -1))


def _copy_piece(weight: Weight, piece: WeightPart, merged: Sequence[Tensor | None]) -> None:
    for whole, part in zip(merged, weight[:3], strict=False):
        if whole is not None and part is not None:
            piece.of(whole).copy_(part)


def _check_same_layout(weight: Weight, piece: WeightPart, matrix: Matrix) -> None:
    if matrix.packed is None:
        return
    held = Weight(*matrix.packed.tensors())
    identity = torch.arange(weight.in_features, dtype=torch.int32, device=weight.data.device)
    order = identity if held.order is None else held.order[piece.expert]
    if _layout(weight) != _layout(held) or not order.equal(
        identity if weight.order is None else weight.order
    ):
        raise ValueError(
            f"{piece.name} differs in its bits, groups or activation order from the loaded layer"
        )


def _layout(weight: Weight) -> list[tuple[int, torch.dtype] | None]:
    return [None if x is None else (x.shape[-1], x.dtype) for x in weight[:3]]


def _check_shapes(weight: Weight, rows: int, inputs: int) -> None:
    if weight.data.ndim != 2 or (weight.num_rows, weight.in_features) != (rows, inputs):
        raise ValueError(
            f"it has shape {[weight.num_rows, weight.in_features]}, not {[rows, inputs]}"
        )
    wanted = (rows, -(-inputs // weight.group_size))
    fit = all(x is None or x.shape == wanted for x in (weight.scales, weight.zeros))
    if not fit or weight.group_size < min(INT4_PACK_SIZE, inputs):
        raise ValueError(f"its scales are not for groups of a power of two from {INT4_PACK_SIZE}")


def _check_inputs(name: str, inputs: int, bits: int) -> None:
    multiple = 128 // bits
    if inputs % multiple:
        raise ValueError(
            f"{name} has {inputs} inputs; at {bits} bits it needs a multiple of {multiple}"
        )
