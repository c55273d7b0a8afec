"""Recurrent layers' operations. `kernels/recurrent/calls.py` describes their arguments."""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.recurrent.calls import Conv, GatedNorm, ScanParams, ScanState, StateWork


class PrepareStates(Protocol):
    """Plan a step's recurrent layers, from the rows that `PrepareInputs` wrote."""

    def __call__(
        self,
        rows: Tensor,
        slot_entries: Tensor,
        checkpoints: Tensor,
        interval: int,
        work: StateWork,
        /,
    ) -> None: ...


class CausalConv(Protocol):
    """A causal depthwise convolution over each sequence's tokens."""

    def __call__(self, x: Tensor, conv: Conv, work: StateWork, /) -> Tensor: ...


class LinearAttention(Protocol):
    """`CausalConv`, and then gated delta net or, without `beta`, Mamba-2's scan."""

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        beta: Tensor | None,
        conv: Conv,
        params: ScanParams,
        state: ScanState,
        work: StateWork,
        /,
    ) -> Tensor: ...


class SelectiveScan(Protocol):
    """Mamba-1's scan."""

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        params: ScanParams,
        state: ScanState,
        work: StateWork,
        /,
    ) -> Tensor: ...


class GatedRMSNorm(Protocol):
    """An RMSNorm over each group of channels, before or after a product with silu(gate)."""

    def __call__(self, x: Tensor, gate: Tensor, norm: GatedNorm, /) -> Tensor: ...
