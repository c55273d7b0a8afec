import pytest
import torch

from stepgraph.kernels.sampling.logprobs_reference import LogprobQuery
from tests.engines import DEVICE
from tests.kernels.steps import (
    DTYPES,
    floats,
    integers,
    kernels,
    normal,
    references,
    sample_rows_for,
)

VOCAB = 8193
SAMPLED = [5, 8192, 4096, 0]


def ranked(platform, logits, query, num_entries=6):
    history = integers([[0, 0, 0, token] for token in SAMPLED])
    entries = torch.zeros((4, num_entries, 3), dtype=torch.int32, device=DEVICE)
    platform.rank_tokens(logits, sample_rows_for(4), history, query, entries)
    return entries[..., 0], entries[..., 1].view(torch.float32), entries[..., 2]


def assert_matches_reference(logits, query):
    ours, reference = ranked(kernels(), logits, query), ranked(references(), logits, query)
    for row, count in enumerate(query.count.tolist()):
        for got, expected in zip(ours, reference, strict=True):
            torch.testing.assert_close(got[row, : 1 + count], expected[row, : 1 + count])


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_top_tokens_match_the_reference(dtype, normalize):
    logits = (normal(4, VOCAB + 63) * 4).round().to(dtype)[:, :VOCAB]  # full of ties
    assert_matches_reference(logits, LogprobQuery(integers([5, 0, -1, 2]), normalize=normalize))


def test_listed_tokens_temperature_and_cutoff_match_the_reference():
    listed = integers([[9, 8192, 0, 0, 0], [-1] * 5, [7, 6, 5, 4, 4096], [-1] * 5])
    logits = normal(4, VOCAB)
    cutoff = floats([-torch.inf, 0, 0, float(logits[3].topk(2).values[1])])
    query = LogprobQuery(integers([3, 5, 5, 5]), listed, floats([0, 0.5, 2, 1]), cutoff)
    assert_matches_reference(logits, query)


def test_the_reference_agrees_with_log_softmax_and_a_stable_sort():
    logits = (normal(4, VOCAB) * 4).round()
    ids, values, ranks = ranked(references(), logits, LogprobQuery(integers([5] * 4)))
    order = logits.sort(dim=1, descending=True, stable=True).indices
    assert ids[:, 1:].tolist() == order[:, :5].tolist()
    assert ranks.tolist() == (order.argsort(1).gather(1, ids.long()) + 1).tolist()
    torch.testing.assert_close(values, logits.log_softmax(1).gather(1, ids.long()))
