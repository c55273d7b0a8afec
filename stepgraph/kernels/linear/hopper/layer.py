"""A linear layer as the warpgroups of Hopper's GEMM take it: its constants and its pointers."""

import functools
from typing import NamedTuple

from triton.experimental.gluon import language as gl


class Layer(NamedTuple):
    """The constant `LAYER`."""

    in_features: int
    out_features: int
    num_experts: int  # 0 for a dense layer
    split_k: int
    min_block_m: int  # that of `HopperTiles`
    x_repeats: int  # rows of the output for each row of `x`
    x_stride: int
    out_stride: int
    activation: str
    gated: bool
    limit: float | None
    weight_format: str
    group_size: int  # columns that share a scale
    num_scale_groups: int  # in each of the weight's rows; 0 if it is not quantized
    quant_group: int  # see `store_tile`
    # Warpgroups cannot be handed None, so these say which `Operands` are real.
    has_zeros: bool
    has_bias: bool
    has_topk_weights: bool
    has_factor: bool


class Operands(NamedTuple):
    """What the warpgroups read and write in global memory, without TMA."""

    x_ptr: gl.tensor  # [rows, x_stride] floats, or quantized activations
    scales_ptr: gl.tensor  # [rows of all experts, num_scale_groups] the weight's
    zeros_ptr: gl.tensor  # like `scales_ptr`
    bias_ptr: gl.tensor  # [rows of all experts]
    topk_weights_ptr: gl.tensor  # [num_pairs] routing weights
    out_ptr: gl.tensor  # [split_k, num_tokens or num_pairs, out_stride]
    static_scale_ptr: gl.tensor  # see `store_tile`
    factor: gl.tensor  # multiplies the result


@functools.cache
def as_constants(layer: Layer) -> Layer:
    """A kernel can hand a field on to another function only if it is a `constexpr` itself."""
    return Layer(*map(gl.constexpr, layer))
