import random

import pytest
import torch

from stepgraph.kernels.batch import SampleRows, SlotState
from stepgraph.kernels.step.ngram_lookup_reference import NgramParams
from stepgraph.kernels.step.parallel_drafts_reference import MASK
from stepgraph.kernels.step.speculation_reference import REJECTED, UNDRAFTED, QueryRange
from tests.kernels.steps import (
    VERIFY_ROWS,
    floats,
    integers,
    kernels,
    normal,
    parallel_plan,
    prepared_step,
    references,
)


def test_verify_inputs_and_rejection_sampling():
    actual, expected = (
        prepared_step(platform, VERIFY_ROWS * 2, query_len=3)
        for platform in (kernels(), references())
    )
    assert actual.values() == expected.values()
    for platform, step in ((kernels(), actual), (references(), expected)):
        sampled = step.tokens.roll(-1).view(-1, 3)  # every draft is accepted, but for these
        sampled[1, 1] = sampled[3, 0] = 501
        sampled[4, 2] = sampled[5, 0] = sampled[7, 0] = -1
        rows, flat = step.batch.rows, sampled.view(-1)
        platform.accept_drafts(step.state, rows, step.tokens, step.draws, flat, step.last)
        assert (sampled[:10] > REJECTED).sum(1).tolist() == [3, 2, 1, 1, 2, 0, 3, 1, 2, 3]
        assert (sampled[:10] > UNDRAFTED).sum(1).tolist() == [3, 3, 1, 2, 3] * 2
    assert actual.values() == expected.values()


@pytest.mark.parametrize("span", [QueryRange(-1, 0, 0), QueryRange(0, 1, 1)])
def test_inputs_of_a_drafters_forward(span):
    actual, expected = (
        prepared_step(platform, VERIFY_ROWS, query_len=3) for platform in (kernels(), references())
    )
    for platform, step in ((kernels(), actual), (references(), expected)):
        draws = SampleRows(step.draws.slots[:7], step.draws.positions[:7])
        platform.prepare_spans(step.schedule, step.state, span, step.tokens, step.batch, draws)
        assert (draws.slots[:5] >= 0).tolist() == [True, True, False, span.draft == 0, True]
    assert actual.values() == expected.values()


@pytest.mark.parametrize("platform", [kernels, references])
def test_planning_parallel_drafts(platform):
    """All drafts were accepted; none was; room for one draft; for none; a row that must not run."""
    schedule = integers([[5, 0], [4, 4], [0, 4], [1, 2], [3, 1], [2, 4], [0, 4]])
    computed = integers([10, 20, 30, 40, 50])
    first_unread = integers([9, 18, 30, 37, 0])
    plan = parallel_plan(num_rows=6, max_drafts=3)
    platform().plan_parallel_drafts(schedule, computed, first_unread, 1, plan)
    assert plan.schedule[0, 0] == 5
    assert plan.schedule[1:6].tolist() == [[4, 6], [0, 3], [1, 2], [3, 3], [2, 0]]
    assert plan.starts.tolist() == [9, 18, 30, 37, 46, 7]
    known = [[16, 17, 18, 19], [0], [4, 5], [12, 13, 14], [], []]
    assert plan.sources.view(6, 6).tolist() == [x + [MASK] * (6 - len(x)) for x in known]
    assert plan.sample_rows.slots.tolist() == [4, 4, 4, 0, 0, 0, 1] + [-1] * 11
    assert plan.sample_rows.positions.tolist() == [51, 52, 53, 11, 12, 13, 21] + [0] * 11
    assert plan.sample_indices.tolist() == [3, 4, 5, 6, 7, 8, 13] + [0] * 11


def drafts_by(platform, histories, query_lens, lookup, corpus=None):
    capacity = max(map(len, histories)) + max(query_lens)
    tokens = integers([history + [99] * (capacity - len(history)) for history in histories])
    state = SlotState(tokens, integers(list(map(len, histories))), integers([0] * len(histories)))
    schedule = integers([[len(query_lens), 0], *enumerate(query_lens), [0, 9]])
    platform.look_up_drafts(
        schedule, state, corpus and integers(corpus), lookup, len(query_lens) + 1
    )
    return [
        tokens[slot, len(histories[slot]) :][: query_len - 1].tolist()
        for slot, query_len in schedule[1:-1].tolist()
    ]


@pytest.mark.parametrize("platform", [kernels, references])
def test_ngram_lookup_on_known_cases(platform):
    histories = [
        [1, 2, 3, 4, 9, 2, 5, 1, 2],
        [1, 2, 7, 1, 2, 8, 1, 2],
        [5, 6, 5, 6],
        [4, 2, 7, 2],
        [3],
    ]
    drafts = drafts_by(platform(), histories, [4, 3, 6, 4, 4], NgramParams(2, 3, False))
    assert drafts == [[3, 4, 9], [8, 1], [5, 6, 5, 6, 5], [], []]
    corpus = [-1, 4, 2, 7, 2, 8, 9, -1, 3, 1, 1, 1, 6, 3]
    drafts = drafts_by(platform(), histories, [4] * 5, NgramParams(1, 9, True), corpus)
    assert drafts == [[3, 4], [8, 1], [5, 6], [8, 9], [1]]


def test_ngram_lookup_in_long_texts_matches_the_reference():
    rng = random.Random(0)
    histories = [rng.choices(range(6), k=length) for length in (2, 40, 2049, 17000)]
    corpus = rng.choices(range(-1, 6), k=9000)
    actual, expected = (
        drafts_by(platform, histories, [6] * 4, NgramParams(2, 12, False), corpus)
        for platform in (kernels(), references())
    )
    assert actual == expected
    assert all(actual)


@pytest.mark.parametrize("temperature", [0.0, 2.0])
def test_sampling_from_a_vocabulary_subset_uses_the_full_vocabularys_noise(temperature):
    token_ids, logits = integers(range(3, 9000, 4)), normal(6, 9000)
    whole = torch.full_like(logits, -torch.inf).index_copy(
        1, token_ids.long(), logits[:, token_ids]
    )
    settings = (
        SampleRows(integers([0] * 6), integers(range(6))),
        floats([temperature]),
        integers([[1, 2]]),
        None,
    )
    results = [integers([0] * 6) for _ in range(3)]
    kernels().draw(whole, *settings, results[0])
    kernels().draw(logits[:, token_ids], *settings, results[1], token_ids)
    references().draw(logits[:, token_ids], *settings, results[2], token_ids)
    assert results[0].tolist() == results[1].tolist() == results[2].tolist()
