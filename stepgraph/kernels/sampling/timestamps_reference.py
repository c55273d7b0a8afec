"""The PyTorch reference for Whisper's timestamp rules."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.sampling.logit_ops_reference import active_rows


@dataclass(frozen=True)
class TimestampIds:
    """The vocabulary's layout: text, EOS, other special tokens, no-timestamps, and timestamps."""

    eos: int
    first_timestamp: int
    last_initial_timestamp: int
    """The latest with which a transcript may start."""


def mask_timestamps(
    scores: Tensor, draws: SampleRows, tokens: Tensor, starts: Tensor, ids: TimestampIds
) -> None:
    """Set the logits that would break a transcript's form to -inf, as transformers does.

    A transcript is a series of segments: a timestamp, text, and a later timestamp. `starts` [slots]
    is the position in `tokens` at which each slot's transcript starts, or -1 for no rules.
    """
    first = ids.first_timestamp
    for row, slot, position in active_rows(draws, starts >= 0):
        start = int(starts[slot])
        if position < start:
            continue
        logits = scores[row]
        transcript = tokens[slot, start:position].tolist()
        is_timestamp = [token >= first for token in transcript]
        has_closed_segment = is_timestamp[-2:] == [False, True]

        logits[first - 1] = -torch.inf  # no-timestamps
        if not transcript:
            logits[:first] = -torch.inf
            logits[ids.last_initial_timestamp + 1 :] = -torch.inf
        elif has_closed_segment:
            logits[: ids.eos] = -torch.inf
        elif is_timestamp[-1]:
            logits[first:] = -torch.inf

        if any(is_timestamp):  # only a segment's start may repeat the latest time
            latest = max(transcript)
            logits[first : latest if has_closed_segment else latest + 1] = -torch.inf

        if logits[first:].float().logsumexp(0) > logits[:first].max().float():
            logits[:first] = -torch.inf
