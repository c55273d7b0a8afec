"""Reading one layer's tensors, in each published format, into the one that the kernels use."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from stepgraph.kernels.linear.weight import INT4_PACK_SIZE, SYMMETRIC_ZERO, Weight, pack_nibbles

FLOAT8 = torch.float8_e4m3fn
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]

Tensors = Mapping[str, Tensor]
"""One layer's tensors, by the last part of their names."""


def read_awq(tensors: Tensors) -> Weight:
    def columns(words: Tensor) -> Tensor:
        return _unpack_int4(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).t()

    return _int4_weight(
        columns(tensors["qweight"]), tensors["scales"].t(), columns(tensors["qzeros"])
    )


def read_gptq(tensors: Tensors, zero_offset: int) -> Weight:
    """The first version of the format stores each zero point minus one."""
    values = _unpack_int4(tensors["qweight"].t())
    zeros = (_unpack_int4(tensors["qzeros"]) + zero_offset) % 16
    return _int4_weight(values, tensors["scales"].t(), zeros.t(), tensors.get("g_idx"))


def read_compressed(tensors: Tensors, needed: Collection[str] = ()) -> Weight:
    """`needed` are tensors that are optional in the format, but that the config promises."""
    if "weight_packed" not in tensors:
        return read_float8(tensors)
    if lacking := sorted(set(needed) - tensors.keys()):
        raise ValueError(f"it lacks {lacking[0]!r}, which 'symmetric' or 'actorder' calls for")
    values = _unpack_int4(tensors["weight_packed"])
    zeros = tensors.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack_int4(zeros.t()).t()[: len(values)]
    elif zeros is not None:
        zeros = per_channel(zeros, len(values)) + SYMMETRIC_ZERO
    scales = per_channel(tensors["weight_scale"], len(values))
    return _int4_weight(values, scales, zeros, tensors.get("weight_g_idx"))


def read_float8(tensors: Tensors) -> Weight:
    """Per-tensor, per-channel or per-block scales. `weight_scale_inv` is a multiplier too."""
    data = tensors["weight"]
    zeros = tensors.get("weight_zero_point")
    scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    if data.dtype != FLOAT8:
        raise ValueError(f"it holds {data.dtype}, not {FLOAT8}")
    if not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}, not floating point (scale_fmt)")
    if zeros is not None and zeros.float().any():
        raise ValueError("float8 with zero points is not supported")
    return Weight(data, per_channel(scales.float(), len(data)))


def quantize_to_float8(tensors: Tensors) -> Weight:
    values = tensors["weight"].float()
    fp8_max = torch.finfo(FLOAT8).max
    scales = values.abs().amax(1, keepdim=True).clamp(min=1e-12) / fp8_max
    return Weight((values / scales).clamp(-fp8_max, fp8_max).to(FLOAT8), scales)


def _unpack_int4(words: Tensor) -> Tensor:
    """Expand int32 words along the second dimension to 8 values each, lowest nibble first."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).to(torch.uint8).flatten(1)


def per_channel(values: Tensor, num_rows: int) -> Tensor:
    """Expand scales or zeros from [row blocks, groups] to [num_rows, groups]."""
    values = values.reshape(len(values) if values.ndim else 1, -1)
    block_height = 1 << (-(-num_rows // len(values)) - 1).bit_length()
    if -(-num_rows // block_height) != len(values):
        raise ValueError(f"{len(values)} rows of scales do not fit {num_rows} outputs")
    return values[torch.arange(num_rows, device=values.device) // block_height]


def _int4_weight(
    values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None = None
) -> Weight:
    """`groups` has the group of each input. Sorting by it puts each group's columns together."""
    if values.shape[1] % INT4_PACK_SIZE:
        raise ValueError(
            f"4-bit layers need a multiple of {INT4_PACK_SIZE} inputs, not {values.shape[1]}"
        )
    order = None
    if groups is not None and (groups.diff() < 0).any():
        groups, order = groups.sort(stable=True)
        values = values[:, order]
        order = order.int()
    weight = Weight(pack_nibbles(values), scales, None if zeros is None else zeros.byte(), order)
    if groups is not None and scales.shape[1] > 1:
        regular = torch.arange(weight.in_features, device=groups.device) // weight.group_size
        if not torch.equal(groups.long(), regular):
            raise ValueError("its groups of inputs are not all one size")
    return weight
