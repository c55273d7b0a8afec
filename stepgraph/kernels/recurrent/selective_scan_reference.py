"""The PyTorch reference for Mamba-1's selective scan.

Each channel has a state h of [state_size], and every element of it has a decay of its own:

    h = exp(dt * A) * h + dt * x * B
    output = h @ C + D * x
"""

import torch
from torch import Tensor

from stepgraph.kernels.recurrent.calls import ScanParams, ScanState, StateWork
from stepgraph.kernels.recurrent.scan_reference import Recurrence, scan_rows, time_steps


def selective_scan(
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    params: ScanParams,
    state: ScanState,
    work: StateWork,
) -> Tensor:
    """[num_tokens, num_channels]. `SelectiveScanCall` describes the arguments."""
    recurrence = _SelectiveScan(x, dt, B, C, params)
    scan_rows(recurrence, state, work)
    output = recurrence.output
    if params.D is not None:
        output += params.D * x
    return output.to(x.dtype)


class _SelectiveScan(Recurrence):
    def __init__(self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, params: ScanParams) -> None:
        self._inputs = torch.cat([x, B], 1).float()
        self._dt = time_steps(dt, params)
        self._C = C.float()
        self._A = -params.A_log.exp()
        self.output = torch.zeros_like(self._dt)

    def advance(self, state: Tensor, token: int) -> Tensor:
        state = self.replay(state, self._inputs[token, None], self._dt[token, None])
        self.output[token] = state @ self._C[token]
        return state

    def ring_inputs(self, token: int) -> tuple[Tensor, Tensor]:
        return self._inputs[token], self._dt[token]

    def replay(self, state: Tensor, inputs: Tensor, floats: Tensor) -> Tensor:
        for x_and_B, dt in zip(inputs, floats, strict=True):
            x, B = x_and_B.split(list(state.shape))
            state = state * (dt[:, None] * self._A).exp() + torch.outer(dt * x, B)
        return state
