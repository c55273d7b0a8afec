"""Recurrent layers: the causal convolution, linear attention, and the gated norm after a scan."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels import collectives  # noqa: F401  (defines the operations)
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.op_arguments import pack
from stepgraph.kernels.recurrent import ops  # noqa: F401  (defines the operations)
from stepgraph.kernels.recurrent.calls import (
    Conv,
    ConvCall,
    GatedNorm,
    GatedNormCall,
    LinearAttentionCall,
    ScanParams,
    ScanState,
    StateWork,
)
from stepgraph.kernels.recurrent.state_spec import ConvSpec, LinearAttentionSpec, StateSpec
from stepgraph.models.layers.linear import meta_float32, meta_parameter

MAX_KERNEL_SIZE = 16
MAX_STATE_DIM = 256
MAX_TIME_STEP = torch.finfo(torch.float32).max


class RecurrentLayer(nn.Module):
    """A layer that keeps a state for each sequence, and declares it in `state_spec`."""

    def __init__(self) -> None:
        super().__init__()
        self.state_index = -1
        """Its first tensor in `Batch.states`. It is set when the engine is built."""

    @property
    def state_spec(self) -> StateSpec:
        raise NotImplementedError

    def scan_state(self, batch: Batch) -> ScanState:
        return ScanState(*batch.states[self.state_index : self.state_index + 3])

    def add_float32_weight(self, name: str, *shape: int) -> None:
        """For weights whose rounding errors would add up from token to token."""
        self.register_buffer(name, meta_float32(*shape))


class CausalConv1d(RecurrentLayer):
    """A depthwise convolution over a token and the `kernel_size - 1` before it."""

    def __init__(self, num_channels: int, kernel_size: int, bias: bool, activation: str) -> None:
        super().__init__()
        checks.integer("the convolution's kernel size", kernel_size, 1, MAX_KERNEL_SIZE)
        self.weight = meta_parameter(num_channels, 1, kernel_size)
        self.bias = meta_parameter(num_channels) if bias else None
        self.activation = activation

    @property
    def state_spec(self) -> StateSpec:
        num_channels, _, kernel_size = self.weight.shape
        return ConvSpec(num_channels, kernel_size)

    def arguments(self, batch: Batch) -> Conv:
        """This layer, as an operation takes it."""
        return Conv(self.weight, self.bias, self.activation, batch.states[self.state_index])

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        call = ConvCall(x, self.arguments(batch), state_work(batch), batch.platform)
        return torch.ops.stepgraph.causal_conv(*pack(call))


class LinearAttention(RecurrentLayer):
    """What gated delta net and Mamba-2 share: a convolution, and a scan with a decay for each head.

    `kernels/recurrent/linear_attention_reference.py` has the mathematics.
    """

    conv1d: CausalConv1d
    A_log: Tensor
    dt_bias: Tensor
    D: Tensor | None

    def __init__(
        self, num_key_heads: int, num_value_heads: int, key_dim: int, value_dim: int
    ) -> None:
        super().__init__()
        checks.integer("the size of a recurrent layer's keys or state", key_dim, 1, MAX_STATE_DIM)
        if num_key_heads < 1 or num_value_heads % num_key_heads:
            raise ValueError(
                f"a recurrent layer's {num_value_heads} heads cannot form {num_key_heads} groups"
            )
        self.num_key_heads = num_key_heads
        self.num_value_heads = num_value_heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.dt_limits = (0.0, MAX_TIME_STEP)
        self.add_float32_weight("A_log", num_value_heads)
        self.add_float32_weight("dt_bias", num_value_heads)
        self.register_buffer("D", None)

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def state_spec(self) -> StateSpec:
        return LinearAttentionSpec(
            self.num_key_heads, self.num_value_heads, self.key_dim, self.value_dim
        )

    def scan(self, x: Tensor, dt: Tensor, beta: Tensor | None, batch: Batch) -> Tensor:
        """From the convolution's input to [num_tokens, value_size]."""
        call = LinearAttentionCall(
            x=x,
            dt=dt,
            beta=beta,
            conv=self.conv1d.arguments(batch),
            params=ScanParams(self.A_log, self.dt_bias, self.D, *self.dt_limits),
            state=self.scan_state(batch),
            work=state_work(batch),
            platform=batch.platform,
        )
        return torch.ops.stepgraph.linear_attention(*pack(call))


class GatedRMSNorm(nn.Module):
    """An RMSNorm over each `group_size` channels, before or after a product with silu(gate).

    `size` is its weight's. If that is `group_size`, all groups share it.
    """

    def __init__(self, size: int, group_size: int, eps: float, norm_before_gate: bool) -> None:
        super().__init__()
        self.weight = meta_parameter(size)
        self.group_size = group_size
        self.eps = float(eps)
        self.norm_before_gate = norm_before_gate
        self.all_reduce_ranks: list[int] = []
        """The ranks across which its one group is sharded."""

    def forward(self, x: Tensor, gate: Tensor, batch: Batch) -> Tensor:
        if self.all_reduce_ranks:
            return self._across_ranks(x, gate)
        norm = GatedNorm(self.weight, self.group_size, self.eps, self.norm_before_gate)
        call = GatedNormCall(x, gate, norm, batch.platform)
        return torch.ops.stepgraph.gated_rms_norm(*pack(call))

    def _across_ranks(self, x: Tensor, gate: Tensor) -> Tensor:
        gated = x.float() * F.silu(gate.float())
        measured = x.float() if self.norm_before_gate else gated
        squares = measured.square().sum(-1, keepdim=True)
        squares = torch.ops.stepgraph.all_reduce(squares, self.all_reduce_ranks)
        return (gated * (squares / self.group_size + self.eps).rsqrt() * self.weight).to(x.dtype)


def state_work(batch: Batch) -> StateWork:
    assert batch.state_rows is not None
    assert batch.state_chunks is not None
    return StateWork(batch.state_rows, batch.state_chunks)
