"""The arguments of the recurrent operations, by name."""

from typing import NamedTuple

from torch import Tensor


class StateWork(NamedTuple):
    """A step's plan for its recurrent layers. `work.py` names the columns."""

    rows: Tensor  # [1 + num_rows, STATE_ROW_FIELDS]
    chunks: Tensor  # [1 + max_chunks, STATE_CHUNK_FIELDS]; only the header in a decode step

    @property
    def is_decode_step(self) -> bool:
        return self.chunks.shape[0] == 1

    def decode_query_len(self, num_tokens: int) -> int:
        """More than 1 only in a verify step."""
        return num_tokens // (self.rows.shape[0] - 1) if self.is_decode_step else 1


class Conv(NamedTuple):
    """A causal depthwise convolution, its activation, and its state."""

    weight: Tensor  # [num_channels, 1, kernel_size]
    bias: Tensor | None  # [num_channels]
    activation: str  # a key of `ACTIVATIONS`, or "" for none
    ring: Tensor  # [entries, ring_len, num_channels] its last inputs


class ScanState(NamedTuple):
    """A scan's state tensors. `state_spec.py` has their shapes."""

    checkpoints: Tensor  # float32
    ring: Tensor  # in the model's dtype
    ring_floats: Tensor  # float32: log decays, or Mamba-1's time steps


class ScanParams(NamedTuple):
    """A token's time step is dt = softplus(its input + dt_bias), within the two limits.

    The state decays by exp(-exp(A_log) * dt).
    """

    A_log: Tensor  # float32 [num_value_heads], or for Mamba-1 [num_channels, state_size]
    dt_bias: Tensor | None  # float32 [num_value_heads]; Mamba-1's is in the layer before
    D: Tensor | None  # float32, of each head or channel: the weight of the skip connection
    dt_min: float
    dt_max: float


class ConvCall(NamedTuple):
    """`stepgraph::causal_conv`."""

    x: Tensor  # [num_tokens, num_channels]
    conv: Conv
    work: StateWork
    platform: str


class LinearAttentionCall(NamedTuple):
    """`stepgraph::linear_attention`: a convolution, then gated delta net or Mamba-2's scan."""

    x: Tensor  # [num_tokens, num_channels] see `linear_attention_reference.heads_of`
    dt: Tensor  # [num_tokens, num_value_heads]
    beta: Tensor | None  # like `dt`, before its sigmoid. None for Mamba-2
    conv: Conv
    params: ScanParams
    state: ScanState
    work: StateWork
    platform: str


class SelectiveScanCall(NamedTuple):
    """`stepgraph::selective_scan`: Mamba-1's scan."""

    x: Tensor  # [num_tokens, num_channels]
    dt: Tensor  # like `x`
    B: Tensor  # [num_tokens, state_size]
    C: Tensor  # like `B`
    params: ScanParams
    state: ScanState
    work: StateWork
    platform: str


class GatedNorm(NamedTuple):
    """An RMSNorm over each group of channels, and a product with silu(gate)."""

    weight: Tensor  # [num_channels], or [group_size] if all groups share it
    group_size: int
    eps: float
    norm_before_gate: bool


class GatedNormCall(NamedTuple):
    """`stepgraph::gated_rms_norm`."""

    x: Tensor  # [num_tokens, num_channels]
    gate: Tensor  # like `x`
    norm: GatedNorm
    platform: str
