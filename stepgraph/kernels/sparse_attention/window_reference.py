"""The PyTorch reference for a `Window`: reading each token's last inputs, and appending a step."""

import torch
from torch import Tensor

from stepgraph.kernels.recurrent.conv_reference import load_from_ring, store_in_ring
from stepgraph.kernels.recurrent.prepare_reference import decode_rows, prefill_rows
from stepgraph.kernels.recurrent.work import NO_ENTRY, StateRow
from stepgraph.kernels.sparse_attention.calls import Window


def read_window(x: Tensor, window: Window, token_indices: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs up to each of those tokens, [len(token_indices), window.size, num_channels].

    Also returns which are inside the sequence. The others are zeros.
    """
    ring, work = window.tensors
    rows = work.rows[1 : 1 + int(work.rows[0, 1])]
    first_tokens = rows[:, StateRow._fields.index("first_token")].contiguous()
    own_rows = rows[torch.searchsorted(first_tokens, token_indices, right=True) - 1]
    row = dict(zip(StateRow._fields, own_rows[:, :, None].unbind(1), strict=True))

    indices = token_indices[:, None] + torch.arange(1 - window.size, 1, device=x.device)
    positions = row["position"] + indices - row["first_token"]
    is_new = (positions >= row["position"])[..., None]
    earlier = ring[row["source"], positions % ring.shape[1]]
    inputs = torch.where(is_new, x[indices.clamp(min=0)], earlier)
    is_visible = positions >= 0
    return inputs.masked_fill(~is_visible[..., None], 0), is_visible


def append_to_window(x: Tensor, window: Window) -> None:
    """Bring each row's ring up to its last token, and write the step's snapshots."""
    ring, work = window.tensors
    for row in decode_rows(work):
        _write_rings(x, ring, row, snapshots={row.snapshot: 0})
    for row, chunks in prefill_rows(work):
        snapshots = {c.snapshot: c.first_token + c.num_tokens - row.first_token for c in chunks}
        _write_rings(x, ring, row, snapshots)


def _write_rings(x: Tensor, ring: Tensor, row: StateRow, snapshots: dict[int, int]) -> None:
    """`snapshots` has, by entry, how many of the row's tokens it covers."""
    ring_len = ring.shape[1]
    start = row.position - ring_len
    earlier = load_from_ring(ring[row.source], start, row.position)
    inputs = torch.cat([earlier, x[row.first_token : row.first_token + row.query_len]])
    for entry, num_tokens in (snapshots | {row.entry: row.query_len}).items():
        if entry != NO_ENTRY:
            last_inputs = inputs[num_tokens : num_tokens + ring_len]
            store_in_ring(ring[entry], start + num_tokens, last_inputs)
