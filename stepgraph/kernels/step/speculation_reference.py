"""The PyTorch reference for a verify step's inputs, and for rejection sampling of its drafts.

This is rejection sampling in its shared-noise form. The target model samples at every draft
position by Gumbel-max, with noise that depends only on the seed, the position and the token id. A
draft is accepted if it equals the target's sample for its position. At the first mismatch that
sample replaces the draft, and the later ones are dropped. If every draft is accepted, the sample
after the last is the bonus token. So each kept token is the one that a run without drafts gives.

The usual form accepts a draft x with probability min(1, p(x) / q(x)), for target p and drafter q,
and otherwise samples again from max(0, p - q). Here q is never needed:

- For a deterministic draft, as from n-gram lookup, the two forms have the same distribution: x is
  accepted with probability p(x), and otherwise the token follows p without x.
- A draft model samples with the target's noise, so it is always accepted where q equals p.
  Elsewhere it may be accepted less often than in the usual form. The output still follows p.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.batch import Batch, Row, SampleRows, SlotState
from stepgraph.kernels.step.inputs_reference import fill, write_decode_work

REJECTED = -2
"""Replaces a sample that is not kept, because it follows a rejected draft or a failed sample."""
UNDRAFTED = -3
"""Replaces a sample at a padding token, in a row with fewer drafts than the step has room for."""


class QueryRange(NamedTuple):
    """Which tokens are a row's queries.

    The default is a verify step: the newest known token, then its drafts. A drafter's own forwards
    use other values.
    """

    shift: int = 0  # from the newest known token's position to the row's first
    lookahead: int = 0  # the input at position p is the token at p + lookahead: 1 for a draft head
    draft: int = -1  # if not -1, only rows that are to get this draft run, each at the full length


def prepare_spans(
    schedule: Tensor,
    state: SlotState,
    span: QueryRange,
    tokens: Tensor,
    batch: Batch,
    draws: SampleRows,
) -> None:
    """`prepare_inputs` for a verify step, or for a drafter's forward.

    Every row is padded to the query length `batch.width`. Its last `draws.width` tokens sample.
    """
    step_query_len = batch.width
    num_scheduled = int(schedule[0, 0])
    slots, query_lens = schedule[1 : 1 + num_scheduled].unbind(1)
    if span.draft >= 0:
        query_lens = step_query_len * (query_lens > span.draft + 1)
    first_positions = state.computed[slots] + span.shift

    # These are [num_scheduled, step_query_len], with 0 or -1 for padding.
    offsets = torch.arange(step_query_len, device=tokens.device)
    is_token = offsets < query_lens[:, None]
    token_slots = torch.where(is_token, slots[:, None], -1)
    positions = (first_positions[:, None] + offsets) * is_token
    input_ids = state.tokens[slots[:, None], positions + span.lookahead] * is_token
    sample_positions = (positions + 1 + span.lookahead) * is_token
    fill(tokens, input_ids.flatten(), padding=0)
    fill(batch.positions, positions.flatten(), padding=0)
    fill(batch.owners, token_slots.flatten(), padding=-1)
    fill(draws.slots, token_slots[:, -draws.width :].flatten(), padding=-1)
    fill(draws.positions, sample_positions[:, -draws.width :].flatten(), padding=0)

    first_tokens = torch.arange(num_scheduled, device=tokens.device) * step_query_len
    rows = torch.stack([slots, first_tokens, query_lens, first_positions + query_lens], 1)
    is_running = query_lens > 0
    fill(batch.rows, rows * is_running[:, None], padding=0)
    all_rows = [Row(*fields) for fields in rows.tolist()]
    write_decode_work(batch, {index: row for index, row in enumerate(all_rows) if row.query_len})


def accept_drafts(
    state: SlotState, rows: Tensor, tokens: Tensor, draws: SampleRows, sampled: Tensor, last: Tensor
) -> None:
    """Rejection sampling, and `commit_step` for a verify step.

    Each row appends its samples up to and including the first that differs from its draft. The
    others become `REJECTED` or `UNDRAFTED` in `sampled`, and -1 in `draws.slots`. `last` gets the
    index of the row's last kept sample.

    A row with drafts keeps no failed sample, not even its first: a draft's NaN can spread to it.
    """
    for row, (slot, first_token, query_len, seq_len) in enumerate(rows.tolist()):
        if not query_len:
            last[row] = 0
            continue
        row_end = first_token + query_len
        samples = sampled[first_token:row_end]
        drafts = tokens[first_token + 1 : row_end]
        if samples[0] < 0 and query_len > 1:
            num_kept = 0
        else:
            is_accepted = (samples[:-1] == drafts) & (samples[1:] >= 0)
            num_kept = 1 + int(is_accepted.cumprod(0).sum())

        length = seq_len - query_len + 1  # known tokens, without drafts
        state.tokens[slot, length : length + num_kept] = samples[:num_kept].clamp(min=0)
        state.length[slot] = length + num_kept
        state.computed[slot] = length + num_kept - 1
        samples[num_kept:] = REJECTED
        sampled[row_end : first_token + draws.width] = UNDRAFTED
        draws.slots[first_token + num_kept : row_end] = -1
        last[row] = first_token + max(num_kept - 1, 0)
