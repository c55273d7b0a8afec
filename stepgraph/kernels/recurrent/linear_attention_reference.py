"""The PyTorch reference for gated delta net and Mamba-2, which are both linear attention.

Each head has a state S of [value_dim, key_dim]. A token with query q, key k, value v and decay a
computes

    S = a * S + outer(u, k)
    output = S @ q

In Mamba-2, u = dt * v. Its papers call q, k and v C, B and x, and it adds D * v to the output.
Gated delta net normalizes q and k, and follows the delta rule: u = beta * (v - a * S @ k).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.recurrent.calls import Conv, ScanParams, ScanState, StateWork
from stepgraph.kernels.recurrent.conv_reference import causal_conv
from stepgraph.kernels.recurrent.scan_reference import Recurrence, scan_rows, time_steps

L2_NORM_EPS = 1e-6


class Heads(NamedTuple):
    """A layer's sizes, and where its queries, keys and values start among the channels."""

    num_key_heads: int  # adjacent value heads share a query and a key
    num_value_heads: int
    key_dim: int
    value_dim: int
    query_start: int
    key_start: int
    value_start: int


def heads_of(state: ScanState, has_delta_rule: bool) -> Heads:
    """Gated delta net's channels are [q, k, v], and Mamba-2's are [v, k, q]."""
    _, num_value_heads, value_dim, key_dim = state.checkpoints.shape
    value_size = num_value_heads * value_dim
    key_size = state.ring.shape[2] - value_size
    if has_delta_rule:
        starts = (0, key_size, 2 * key_size)
    else:
        starts = (value_size + key_size, value_size, 0)
    return Heads(key_size // key_dim, num_value_heads, key_dim, value_dim, *starts)


def linear_attention(
    x: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    conv: Conv,
    params: ScanParams,
    state: ScanState,
    work: StateWork,
) -> Tensor:
    """[num_tokens, num_value_heads * value_dim]. `LinearAttentionCall` describes the arguments."""
    heads = heads_of(state, has_delta_rule=beta is not None)
    recurrence = _LinearAttention(causal_conv(x, conv, work), dt, beta, params, heads)
    scan_rows(recurrence, state, work)
    output = recurrence.output
    if params.D is not None:
        output += params.D[:, None] * recurrence.value
    return output.flatten(1).to(x.dtype)


class _LinearAttention(Recurrence):
    def __init__(
        self, x: Tensor, dt: Tensor, beta: Tensor | None, params: ScanParams, heads: Heads
    ) -> None:
        def split(start: int, num_heads: int, size: int) -> Tensor:
            return x[:, start : start + num_heads * size].float().unflatten(1, (num_heads, size))

        query = split(heads.query_start, heads.num_key_heads, heads.key_dim)
        key = split(heads.key_start, heads.num_key_heads, heads.key_dim)
        if beta is not None:
            query = _l2_normalize(query) * heads.key_dim**-0.5
            key = _l2_normalize(key)
        self._heads = heads
        self._group_size = heads.num_value_heads // heads.num_key_heads
        self._query = query.repeat_interleave(self._group_size, 1)
        self._key = key.repeat_interleave(self._group_size, 1)
        self._beta = None if beta is None else beta.float().sigmoid()
        self._dt = time_steps(dt, params)
        self._log_decay = -params.A_log.exp() * self._dt
        self.value = split(heads.value_start, heads.num_value_heads, heads.value_dim)
        self._update = torch.zeros_like(self.value)
        self.output = torch.zeros_like(self.value)

    def advance(self, state: Tensor, token: int) -> Tensor:
        key = self._key[token]
        state = state * self._log_decay[token, :, None, None].exp()
        if self._beta is None:
            update = self._dt[token, :, None] * self.value[token]
        else:
            recalled = (state @ key[:, :, None])[:, :, 0]
            update = self._beta[token, :, None] * (self.value[token] - recalled)
        state = state.baddbmm_(update[:, :, None], key[:, None, :])
        self._update[token] = update
        self.output[token] = (state @ self._query[token, :, :, None])[:, :, 0]
        return state

    def ring_inputs(self, token: int) -> tuple[Tensor, Tensor]:
        key = self._key[token, :: self._group_size]
        return torch.cat([key.flatten(), self._update[token].flatten()]), self._log_decay[token]

    def replay(self, state: Tensor, inputs: Tensor, floats: Tensor) -> Tensor:
        heads = self._heads
        key_size = heads.num_key_heads * heads.key_dim
        keys = inputs[:, :key_size].unflatten(1, (-1, heads.key_dim))
        keys = keys.repeat_interleave(self._group_size, 1)
        updates = inputs[:, key_size:].unflatten(1, (-1, heads.value_dim))
        cumulative = floats.cumsum(0)
        decayed = updates * (cumulative[-1] - cumulative).exp()[:, :, None]
        added = torch.einsum("thv,thk->hvk", decayed, keys)
        return state * cumulative[-1, :, None, None].exp() + added


def _l2_normalize(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
