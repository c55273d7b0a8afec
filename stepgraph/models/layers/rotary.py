"""Rotary position embeddings: RoPE and M-RoPE, with linear, Llama 3, YaRN and other scalings."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.attention import ops  # noqa: F401  (defines stepgraph::rotate)
from stepgraph.kernels.step.mrope_reference import TIME
from stepgraph.models.config import FULL, SLIDING, ModelConfig

_LONGEST_SHARED_TABLE = 2**17


class Rotary(nn.Module):
    """Owns RoPE's cos/sin table. Build one, and share it between layers.

    It rotates the two halves of each head (NeoX style). `head_size` is head_dim. With
    `rotary_dim` (partial RoPE), it rotates the halves of so many leading elements, and the model
    answers for `partial_rotary_factor`.
    """

    table: Tensor  # [max_model_len and padding, rotary_dim] cosines, then sines, in float32

    def __init__(self, config: ModelConfig, head_size: int, rotary_dim: int | None = None) -> None:
        super().__init__()
        rope: dict[str, Any] = config.rope | {"partial_rotary_factor": _rotated_fraction(config)}
        _check_rope(rope, allow_partial=rotary_dim is not None)
        if rotary_dim is None or rope["rope_type"] == "proportional":
            rotary_dim = head_size
        elif rotary_dim % 2 or not 0 < rotary_dim <= head_size:
            raise ValueError(
                f"RoPE cannot rotate {rotary_dim} of a head's {head_size} elements "
                "(partial_rotary_factor); it takes an even number, from 2 to all of them"
            )
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
        inv_freq = 1 / rope["rope_theta"] ** exponents
        try:
            inv_freq, mscale = _SCALINGS[rope["rope_type"]](inv_freq, rope)
        except KeyError as missing:
            raise ValueError(
                f"{rope['rope_type']} RoPE scaling needs {missing} in rope_parameters"
            ) from None
        table = _cos_sin_table(inv_freq, mscale, config)
        self.register_buffer("table", table, persistent=False)

    def forward(self, heads: Tensor, positions: Tensor) -> Tensor:
        """`heads` is [num_tokens, num_heads, head_dim], and `positions` is [num_tokens]."""
        return torch.ops.stepgraph.rotate(heads, self.table, positions)


class MRotary(Rotary):
    """M-RoPE, in which each frequency follows a token's position in time, height or width.

    For text that is plain RoPE. After `allocate`, the engine writes each step's cosines and sines
    to `cos_sin`, as `kernels/step/mrope_reference.py` describes.
    """

    axes: Tensor  # [rotary_dim / 2] int32

    def __init__(
        self,
        config: ModelConfig,
        head_dim: int,
        rotary_dim: int | None,
        default_sections: list[int],
        interleaved: bool,
    ) -> None:
        super().__init__(config, head_dim, rotary_dim)
        sections = config.rope.get("mrope_section", default_sections)
        axes = _mrope_axes(sections, self.table.shape[1] // 2, interleaved)
        self.register_buffer("axes", axes, persistent=False)
        self.cos_sin: Tensor | None = None

    def allocate(self, max_tokens: int) -> Tensor:
        """Call it before the model is compiled. Returns [max_tokens, rotary_dim], to be filled."""
        self.cos_sin = self.table.new_zeros((max_tokens, self.table.shape[1]))
        return self.cos_sin

    def forward(self, heads: Tensor, positions: Tensor) -> Tensor:
        if self.cos_sin is None:
            return super().forward(heads, positions)
        return torch.ops.stepgraph.rotate(heads, self.cos_sin, None)


def _mrope_axes(sections: Any, num_pairs: int, interleaved: bool) -> Tensor:
    """The axis of each frequency. `sections` says how many each axis has."""
    listed = checks.listed("mrope_section", sections)
    sizes = [checks.integer("a size in mrope_section", size, 0) for size in listed]
    if len(sizes) != 3 or not (interleaved or sum(sizes) == num_pairs):
        checks.refuse("mrope_section", f"three sizes that add up to {num_pairs}", sections)
    if interleaved:
        axes = [i % 3 if i < 3 * sizes[i % 3] else TIME for i in range(num_pairs)]
    else:
        axes = [axis for axis, size in enumerate(sizes) for _ in range(size)]
    return torch.tensor(axes, dtype=torch.int32, device="cpu")


def partial_rotary(config: ModelConfig, head_dim: int) -> Rotary:
    """RoPE over the leading `partial_rotary_factor` of each head."""
    return Rotary(config, head_dim, partial_rotary_dim(config, head_dim))


def partial_rotary_dim(config: ModelConfig, head_dim: int) -> int:
    return int(head_dim * _rotated_fraction(config))


def _rotated_fraction(config: ModelConfig) -> float:
    factor = config.rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    return checks.number("partial_rotary_factor", factor, 0, 1, above=True)


def _cos_sin_table(inv_freq: Tensor, mscale: float, config: ModelConfig) -> Tensor:
    """It may have 512 MiB, so it is filled in place, and trailing zero frequencies cost nothing."""
    num_pairs = len(inv_freq)
    num_rotating = int(inv_freq.count_nonzero())
    positions = torch.arange(config.max_model_len, dtype=torch.float32, device="cpu")
    angles = positions[:, None] * inv_freq[:num_rotating]
    table = angles.new_zeros((_table_length(config), 2 * num_pairs))
    cos, sin = table[: len(positions)].split(num_pairs, 1)
    cos[:, :num_rotating] = angles.cos().mul_(mscale)
    cos[:, num_rotating:] = mscale
    sin[:, :num_rotating] = angles.sin_().mul_(mscale)
    return table


def _table_length(config: ModelConfig) -> int:
    """Compiled code depends on the table's shape, so that seldom follows `max_model_len`."""
    length = max(_LONGEST_SHARED_TABLE, 1 << (config.max_model_len - 1).bit_length())
    stated = config.get("max_position_embeddings", 0)
    return max(config.max_model_len, min(length, stated))


def _check_rope(rope: dict[str, Any], allow_partial: bool) -> None:
    if FULL in rope or SLIDING in rope:
        raise ValueError("this architecture has no rope_parameters for each type of layer")
    is_partial = rope["partial_rotary_factor"] != 1 and rope["rope_type"] != "proportional"
    if is_partial and not allow_partial:
        raise ValueError("a partial_rotary_factor other than 1 is not supported")
    if rope["rope_type"] not in list(_SCALINGS):
        raise ValueError(
            f"RoPE type {rope['rope_type']!r} is not supported (rope_type in rope_parameters or "
            f"rope_scaling); known: {', '.join(_SCALINGS)}"
        )
    checks.number("rope_theta", rope["rope_theta"], 0, above=True)


def _llama3(inv_freq: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """Keep high frequencies, divide low ones by `factor`, and interpolate between the two."""
    num_rotations = rope["original_max_position_embeddings"] * inv_freq / math.tau
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    smooth = ((num_rotations - low) / max(high - low, 1e-9)).clamp(0, 1)
    return torch.lerp(inv_freq / rope["factor"], inv_freq, smooth), 1.0


def _yarn(inv_freq: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """Like llama3, but the ramp is linear in the pair's index, and attention scores are scaled."""
    num_pairs = len(inv_freq)
    factor = rope["factor"]

    def correction_dim(num_rotations: float) -> float:
        """The index of the pair that rotates this often over the original context."""
        length = rope["original_max_position_embeddings"]
        return num_pairs * math.log(length / (num_rotations * math.tau), rope["rope_theta"])

    low = correction_dim(rope.get("beta_fast") or 32)
    high = correction_dim(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    index = torch.arange(num_pairs, dtype=torch.float32, device="cpu")
    ramp = ((index - low) / (high - low or 0.001)).clamp(0, 1)

    mscale = yarn_mscale(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale = yarn_mscale(factor, rope["mscale"]) / yarn_mscale(factor, rope["mscale_all_dim"])
    return torch.lerp(inv_freq, inv_freq / factor, ramp), rope.get("attention_factor", mscale)


def _proportional(inv_freq: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """Only the highest frequencies rotate. Unlike in partial RoPE, they are a whole head's."""
    inv_freq = inv_freq / rope.get("factor", 1)
    inv_freq[int(rope["partial_rotary_factor"] * len(inv_freq)) :] = 0
    return inv_freq, 1.0


def yarn_mscale(factor: float, coefficient: float) -> float:
    """YaRN's multiplier for queries and keys, in a context that is `factor` times as long."""
    return 1 + 0.1 * coefficient * math.log(max(factor, 1))


# Each returns the scaled inverse frequencies, and a multiplier for the cos/sin table.
_SCALINGS = {
    "default": lambda inv_freq, rope: (inv_freq, 1.0),
    # Dynamic NTK differs only past max_position_embeddings, which is where the context ends.
    "dynamic": lambda inv_freq, rope: (inv_freq, 1.0),
    "linear": lambda inv_freq, rope: (inv_freq / rope["factor"], 1.0),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
