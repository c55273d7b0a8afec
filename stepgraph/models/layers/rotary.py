"""Rotary position embeddings, and the ways that checkpoints stretch them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.attention import ops  # noqa: F401  (defines stepgraph::rotate)
from stepgraph.models.config import FULL, SLIDING, ModelConfig


class Rotary(nn.Module):
    """Rotates each head's two halves by position. Build one, and share it between layers."""

    table: Tensor  # [max_model_len, head_size] cosines, then sines, always in float32

    def __init__(self, config: ModelConfig, head_size: int) -> None:
        super().__init__()
        rope = config.rope
        _check(rope, config)
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size
        try:
            speeds, gain = _SCALINGS[rope["rope_type"]](1 / rope["rope_theta"] ** exponents, rope)
        except KeyError as missing:
            raise ValueError(
                f"{rope['rope_type']} RoPE scaling needs {missing} in rope_parameters"
            ) from None
        positions = torch.arange(config.max_model_len, dtype=torch.float32, device="cpu")
        angles = positions[:, None] * speeds
        table = torch.cat([angles.cos(), angles.sin()], -1) * gain
        self.register_buffer("table", table, persistent=False)

    def forward(self, heads: Tensor, positions: Tensor) -> Tensor:
        return torch.ops.stepgraph.rotate(heads, self.table, positions)


def _check(rope: dict[str, Any], config: ModelConfig) -> None:
    if FULL in rope or SLIDING in rope:
        raise ValueError("this architecture has no rope_parameters for each type of layer")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise ValueError("a partial_rotary_factor other than 1 is not supported")
    if rope["rope_type"] not in list(_SCALINGS):
        raise ValueError(
            f"RoPE type {rope['rope_type']!r} is not supported (rope_type in rope_parameters or "
            f"rope_scaling); known: {', '.join(_SCALINGS)}"
        )
    checks.number("rope_theta", rope["rope_theta"], 0, above=True)


def _llama3(speeds: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """Pairs that turn often within the trained context keep their speed; slow ones stretch."""
    turns = rope["original_max_position_embeddings"] * speeds / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return torch.lerp(speeds / rope["factor"], speeds, kept), 1.0


def _yarn(speeds: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """As llama3, but blended by pair index, and with sharper attention to make up for it."""
    pairs, factor = len(speeds), rope["factor"]

    def pair_that_turns(times: float) -> float:
        trained = rope["original_max_position_embeddings"]
        return pairs * math.log(trained / (times * math.tau), rope["rope_theta"])

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    index = torch.arange(pairs, dtype=torch.float32, device="cpu")
    stretched = ((index - first) / (last - first or 0.001)).clamp(0, 1)

    gain = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = sharpening(rope["mscale"]) / sharpening(rope["mscale_all_dim"])
    return torch.lerp(speeds, speeds / factor, stretched), rope.get("attention_factor", gain)


_SCALINGS = {
    "default": lambda speeds, rope: (speeds, 1.0),
    # It changes only past max_position_embeddings, which is where the context ends.
    "dynamic": lambda speeds, rope: (speeds, 1.0),
    "linear": lambda speeds, rope: (speeds / rope["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
