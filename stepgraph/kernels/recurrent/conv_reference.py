"""The PyTorch reference for the causal convolution over each sequence's tokens."""

import torch
from torch import Tensor

from stepgraph.kernels.linear.projection_reference import ACTIVATIONS
from stepgraph.kernels.recurrent.calls import Conv, StateWork
from stepgraph.kernels.recurrent.prepare_reference import decode_rows, prefill_rows
from stepgraph.kernels.recurrent.work import NO_ENTRY, StateRow


def causal_conv(x: Tensor, conv: Conv, work: StateWork) -> Tensor:
    """`x` is [num_tokens, num_channels]. The output of padding tokens is unspecified."""
    num_earlier = conv.weight.shape[2] - 1
    ring = conv.ring
    output = x.new_zeros(x.shape)
    for row in decode_rows(work):
        if row.snapshot != NO_ENTRY:
            ring[row.snapshot] = ring[row.entry]
        inputs = _convolve_row(x, conv, row, output)
        store_in_ring(ring[row.entry], row.position, inputs[num_earlier:])

    for row, chunks in prefill_rows(work):
        inputs = _convolve_row(x, conv, row, output)
        snapshots = [(c.snapshot, c.first_token + c.num_tokens - row.first_token) for c in chunks]
        for entry, num_tokens in [*snapshots, (row.entry, row.query_len)]:
            if entry != NO_ENTRY:
                last_inputs = inputs[num_tokens : num_tokens + num_earlier]
                store_in_ring(ring[entry], row.position + num_tokens - num_earlier, last_inputs)
    return output


def load_from_ring(ring: Tensor, start: int, end: int) -> Tensor:
    """What `ring` [ring_len, ...] holds for the positions from `start` to `end`."""
    return ring[torch.arange(start, end, device=ring.device) % len(ring)]


def store_in_ring(ring: Tensor, start: int, values: Tensor) -> None:
    ring[torch.arange(start, start + len(values), device=ring.device) % len(ring)] = values


def _convolve_row(x: Tensor, conv: Conv, row: StateRow, output: Tensor) -> Tensor:
    """Write the row's output. Returns its inputs, with the `kernel_size - 1` before them."""
    kernel_size = conv.weight.shape[2]
    tokens = slice(row.first_token, row.first_token + row.query_len)
    first_position = row.position - kernel_size + 1
    earlier = load_from_ring(conv.ring[row.source], first_position, row.position)
    earlier[: max(0, -first_position)] = 0  # before the sequence's start
    inputs = torch.cat([earlier, x[tokens]])

    y = (inputs.float().unfold(0, kernel_size, 1) * conv.weight[:, 0].float()).sum(-1)
    if conv.bias is not None:
        y += conv.bias
    output[tokens] = ACTIVATIONS[conv.activation](y) if conv.activation else y
    return inputs
