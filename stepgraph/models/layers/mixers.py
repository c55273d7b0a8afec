"""The recurrent blocks that take attention's place in a layer, with their projections."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.op_arguments import pack
from stepgraph.kernels.recurrent.calls import ScanParams, SelectiveScanCall
from stepgraph.kernels.recurrent.state_spec import SelectiveScanSpec, StateSpec
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.basic import activation_name
from stepgraph.models.layers.linear import Linear, MergedLinear
from stepgraph.models.layers.recurrent import (
    MAX_STATE_DIM,
    MAX_TIME_STEP,
    CausalConv1d,
    GatedRMSNorm,
    LinearAttention,
    RecurrentLayer,
    state_work,
)


class GatedDeltaNet(LinearAttention):
    """GDN, the linear attention of Qwen3.5 and Qwen3-Next. A subclass has the input projections."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        self.conv1d = CausalConv1d(
            2 * self.key_size + self.value_size,
            config.linear_conv_kernel_dim,
            bias=False,
            activation=activation_name(config.hidden_act),
        )
        self.norm = GatedRMSNorm(
            self.value_dim, self.value_dim, config.rms_norm_eps, norm_before_gate=True
        )
        self.out_proj = Linear(self.value_size, config.hidden_size)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """The queries, keys and values as one tensor; the gate z; beta's logit b; dt's input a."""
        raise NotImplementedError

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, z, b, a = self.project(x)
        return self.out_proj(self.norm(self.scan(qkv, a, b, batch), z, batch))


class SeparateGatedDeltaNet(GatedDeltaNet):
    """Qwen3.5's layout: four input projections. They run as one GEMM, or as two."""

    def __init__(self, config: ModelConfig, as_one_gemm: bool) -> None:
        super().__init__(config)
        large = {"in_proj_qkv": 2 * self.key_size + self.value_size, "in_proj_z": self.value_size}
        small = dict.fromkeys(("in_proj_b", "in_proj_a"), self.num_value_heads)
        self.in_proj = MergedLinear(config.hidden_size, large | small if as_one_gemm else large)
        self.small_proj = None if as_one_gemm else MergedLinear(config.hidden_size, small)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.small_proj is None:
            return self.in_proj(x)
        return *self.in_proj(x), *self.small_proj(x)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's layout: each key head's rows of q, k, v and z are adjacent, as are b's and a's.

    The results are reordered, and not the weights, which may be quantized or have adapters.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.in_proj_qkvz = Linear(config.hidden_size, 2 * self.key_size + 2 * self.value_size)
        self.in_proj_ba = Linear(config.hidden_size, 2 * self.num_value_heads)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        group_size = self.num_value_heads // self.num_key_heads
        sizes = [self.key_dim] * 2 + [group_size * self.value_dim] * 2
        q, k, v, z = self._deinterleave(self.in_proj_qkvz(x), sizes)
        b, a = self._deinterleave(self.in_proj_ba(x), [group_size] * 2)
        return torch.cat([q, k, v], -1), z, b, a

    def _deinterleave(self, y: Tensor, sizes: list[int]) -> list[Tensor]:
        by_key_head = torch.unflatten(y, -1, (self.num_key_heads, -1))
        return [part.flatten(1) for part in by_key_head.split(sizes, dim=-1)]


class Mamba2Sizes(NamedTuple):
    """A Mamba-2 mixer's settings, which each family's config spells differently."""

    hidden_size: int
    num_heads: int
    head_dim: int
    state_size: int
    num_groups: int  # of heads that share B and C
    norm_groups: int
    conv_kernel: int
    conv_bias: bool
    proj_bias: bool
    activation: str
    eps: float
    time_step_limit: Any  # as config.json has it


class Mamba2Mixer(LinearAttention):
    def __init__(self, sizes: Mamba2Sizes) -> None:
        super().__init__(sizes.num_groups, sizes.num_heads, sizes.state_size, sizes.head_dim)
        inner = self.value_size
        num_channels = inner + 2 * self.key_size
        num_outputs = inner + num_channels + sizes.num_heads
        self.in_proj = Linear(sizes.hidden_size, num_outputs, bias=sizes.proj_bias)
        self.conv1d = CausalConv1d(
            num_channels, sizes.conv_kernel, sizes.conv_bias, activation_name(sizes.activation)
        )
        self.add_float32_weight("D", sizes.num_heads)
        self.dt_limits = _time_step_limits(sizes.time_step_limit)
        self.norm = GatedRMSNorm(
            inner, inner // sizes.norm_groups, sizes.eps, norm_before_gate=False
        )
        self.out_proj = Linear(inner, sizes.hidden_size, bias=sizes.proj_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        sizes = [self.value_size, self.value_size + 2 * self.key_size, self.num_value_heads]
        gate, xBC, dt = self.in_proj(x).split(sizes, dim=-1)
        return self.out_proj(self.norm(self.scan(xBC, dt, None, batch), gate, batch))


class MambaMixer(RecurrentLayer):
    """Mamba-1's selective scan. B, C and the time step come from the convolution's result."""

    A_log: Tensor
    D: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        inner = config.get("intermediate_size", int(config.expand * size))
        rank = math.ceil(size / 16) if config.time_step_rank == "auto" else config.time_step_rank
        self.rank = checks.integer("time_step_rank", rank, 1)
        self.state_size = checks.integer("state_size", config.state_size, 1, MAX_STATE_DIM)
        self.in_proj = Linear(size, 2 * inner, bias=config.use_bias)
        self.conv1d = CausalConv1d(
            inner, config.conv_kernel, config.use_conv_bias, activation_name(config.hidden_act)
        )
        self.x_proj = Linear(inner, self.rank + 2 * self.state_size, packable=False)
        self.dt_proj = Linear(self.rank, inner, bias=True, packable=False)
        self.dt_proj.supports_lora = False  # transformers reads its weight, and skips an adapter
        self.add_float32_weight("A_log", inner, self.state_size)
        self.add_float32_weight("D", inner)
        self.out_proj = Linear(inner, size, bias=config.use_bias)

    @property
    def state_spec(self) -> StateSpec:
        return SelectiveScanSpec(*self.A_log.shape)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x, gate = self.in_proj(x).chunk(2, dim=-1)
        x = self.conv1d(x, batch)
        dt, B, C = self.x_proj(x).split([self.rank, self.state_size, self.state_size], dim=-1)
        call = SelectiveScanCall(
            x=x,
            dt=self.dt_proj(dt),
            B=B,
            C=C,
            params=ScanParams(self.A_log, None, self.D, 0.0, MAX_TIME_STEP),
            state=self.scan_state(batch),
            work=state_work(batch),
            platform=batch.platform,
        )
        return self.out_proj(torch.ops.stepgraph.selective_scan(*pack(call)) * F.silu(gate))


class ShortConv(nn.Module):
    """LFM2's gated convolution."""

    def __init__(self, size: int, kernel_size: int, bias: bool) -> None:
        super().__init__()
        self.in_proj = Linear(size, 3 * size, bias=bias)
        self.conv1d = CausalConv1d(size, kernel_size, bias, activation="")
        self.out_proj = Linear(size, size, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        B, C, x = self.in_proj(x).chunk(3, dim=-1)
        return self.out_proj(C * self.conv1d(B * x, batch))


def _time_step_limits(stated: Any) -> tuple[float, float]:
    if stated is None:
        return 0.0, MAX_TIME_STEP
    # transformers 5 writes infinity as {"__float__": "Infinity"}.
    limits = [
        math.inf
        if x in (math.inf, {"__float__": "Infinity"})
        else checks.number("a time step", x, 0)
        for x in checks.listed("time_step_limit", stated)
    ]
    if len(limits) != 2 or limits[0] > limits[1]:
        checks.refuse("time_step_limit in config.json", "a lower and an upper limit", stated)
    return float(limits[0]), float(min(limits[1], MAX_TIME_STEP))
