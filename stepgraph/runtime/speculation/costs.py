"""A roofline estimate of what drafts add to a step, from the weights. Only the ratios matter.

Reads of the KV cache are left out. Drafts share them, so on long contexts the estimate is too high.
"""

import math
from dataclasses import dataclass

import torch
from torch import nn

from stepgraph.models.layers.attention import CachedLayer, SharedKVAttention
from stepgraph.models.layers.linear import LinearBase
from stepgraph.models.layers.moe import Experts
from stepgraph.models.layers.recurrent import CausalConv1d
from stepgraph.runtime.limits import Limits

_MAX_GEMV_TOKENS = 2


@dataclass(frozen=True)
class _Hardware:
    bytes_per_second: float
    flops_per_second: float
    gemv_layer_seconds: float
    """The launch overhead of one layer, for up to `_MAX_GEMV_TOKENS` tokens."""
    gemm_layer_seconds: float
    """The same, for more tokens."""


_H100 = _Hardware(
    bytes_per_second=3e12, flops_per_second=8e14, gemv_layer_seconds=12e-6, gemm_layer_seconds=20e-6
)
_CPU = _Hardware(
    bytes_per_second=2e10, flops_per_second=1e11, gemv_layer_seconds=4e-4, gemm_layer_seconds=6e-4
)


def draft_costs(target: nn.Module, drafter: nn.Module | None, limits: Limits) -> list[float]:
    """For each number of rows from 1, the time to draft and verify, in plain steps."""
    verify_query_len = limits.verify_query_len
    target_cost = _ForwardCost(target)
    drafter_cost = _ForwardCost(drafter) if drafter else None
    costs = []
    for num_rows in range(1, limits.max_verify_rows + 1):
        seconds = target_cost.seconds(num_rows * verify_query_len)
        if drafter_cost and limits.parallel_drafting:
            seconds += drafter_cost.seconds(num_rows * limits.longest_query_len)
        elif drafter_cost:
            seconds += (verify_query_len - 1) * drafter_cost.seconds(num_rows)
        costs.append(seconds / target_cost.seconds(num_rows))
    return costs


class _ForwardCost:
    """Estimates the time of one model's forward pass."""

    def __init__(self, model: nn.Module) -> None:
        parameter = next(model.parameters())
        self._hardware = _CPU if parameter.is_cpu else _H100
        self._itemsize = parameter.itemsize
        # Each recurrent mixer has one convolution.
        layer_kinds = CachedLayer | SharedKVAttention | CausalConv1d
        self._num_layers = sum(isinstance(x, layer_kinds) for x in model.modules())

        active_fractions: dict[nn.Module, float] = {}
        for module in model.modules():
            if isinstance(module, Experts):
                for child in module.children():
                    active_fractions[child] = module.top_k / module.num_experts

        self._num_weights: dict[tuple[float, float], int] = {}
        """Keyed by (the fraction of them that one token uses, bytes per weight)."""
        for layer in model.modules():
            if not isinstance(layer, LinearBase):
                continue
            num_weights = torch.Size(layer.shape).numel()
            bytes_per_weight: float = self._itemsize
            if layer.quantized:
                bytes_per_weight = layer.quantized.data.nbytes / num_weights
            key = active_fractions.get(layer, 1.0), bytes_per_weight
            self._num_weights[key] = self._num_weights.get(key, 0) + num_weights

    def seconds(self, num_tokens: int) -> float:
        hardware = self._hardware
        is_gemv = num_tokens <= _MAX_GEMV_TOKENS
        bytes_read = 0.0
        flops = 0.0
        for (active_fraction, bytes_per_weight), num_weights in self._num_weights.items():
            if not is_gemv:
                # A GEMM takes as long to dequantize 4-bit weights as to read 8-bit ones.
                bytes_per_weight = max(bytes_per_weight, 1)
            fraction_read = 1 - (1 - active_fraction) ** num_tokens
            bytes_read += num_weights * bytes_per_weight * fraction_read
            flops += 2 * num_weights * active_fraction * num_tokens
        memory_seconds = bytes_read / hardware.bytes_per_second
        compute_seconds = flops / hardware.flops_per_second
        layer_seconds = hardware.gemv_layer_seconds if is_gemv else hardware.gemm_layer_seconds
        return math.hypot(memory_seconds, compute_seconds) + self._num_layers * layer_seconds
