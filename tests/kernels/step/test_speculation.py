import random

import pytest
import torch

from stepgraph.kernels.batch import Draws, SlotState
from stepgraph.kernels.step.ngram_lookup_reference import Lookup
from stepgraph.kernels.step.speculation_reference import REJECTED, UNDRAFTED, Span
from tests.kernels.steps import SPANS, floats, integers, kernels, normal, prepared_step, references


def test_spans_and_what_is_kept_of_them():
    ours, twin = (
        prepared_step(platform, SPANS * 2, width=3) for platform in (kernels(), references())
    )
    assert ours.values() == twin.values()
    for platform, step in ((kernels(), ours), (references(), twin)):
        sampled = step.tokens.roll(-1).view(-1, 3)  # every draft is right, but for these
        sampled[1, 1] = sampled[3, 0] = 501
        sampled[4, 2] = sampled[5, 0] = sampled[7, 0] = -1
        rows, flat = step.batch.rows, sampled.view(-1)
        platform.accept_drafts(step.state, rows, step.tokens, step.draws, flat, step.last)
        assert (sampled[:10] > REJECTED).sum(1).tolist() == [3, 2, 1, 1, 2, 0, 3, 1, 2, 3]
        assert (sampled[:10] > UNDRAFTED).sum(1).tolist() == [3, 3, 1, 2, 3] * 2
    assert ours.values() == twin.values()


@pytest.mark.parametrize("span", [Span(-1, 0, 0), Span(0, 1, 1)])
def test_a_drafters_spans(span):
    ours, twin = (prepared_step(platform, SPANS, width=3) for platform in (kernels(), references()))
    for platform, step in ((kernels(), ours), (references(), twin)):
        draws = Draws(step.draws.slots[:7], step.draws.positions[:7])
        platform.prepare_spans(step.schedule, step.state, span, step.tokens, step.batch, draws)
        assert (draws.slots[:5] >= 0).tolist() == [True, True, False, span.draft == 0, True]
    assert ours.values() == twin.values()


def drafts_by(platform, histories, counts, lookup, corpus=None):
    room = max(map(len, histories)) + max(counts)
    tokens = integers([history + [99] * (room - len(history)) for history in histories])
    state = SlotState(tokens, integers(list(map(len, histories))), integers([0] * len(histories)))
    schedule = integers([[len(counts), 0], *enumerate(counts), [0, 9]])
    platform.look_up_drafts(schedule, state, corpus and integers(corpus), lookup, len(counts) + 1)
    return [
        tokens[slot, len(histories[slot]) :][: count - 1].tolist()
        for slot, count in schedule[1:-1].tolist()
    ]


@pytest.mark.parametrize("platform", [kernels, references])
def test_lookup_by_hand(platform):
    histories = [
        [1, 2, 3, 4, 9, 2, 5, 1, 2],
        [1, 2, 7, 1, 2, 8, 1, 2],
        [5, 6, 5, 6],
        [4, 2, 7, 2],
        [3],
    ]
    drafts = drafts_by(platform(), histories, [4, 3, 6, 4, 4], Lookup(2, 3, False))
    assert drafts == [[3, 4, 9], [8, 1], [5, 6, 5, 6, 5], [], []]
    corpus = [-1, 4, 2, 7, 2, 8, 9, -1, 3, 1, 1, 1, 6, 3]
    drafts = drafts_by(platform(), histories, [4] * 5, Lookup(1, 9, True), corpus)
    assert drafts == [[3, 4], [8, 1], [5, 6], [8, 9], [1]]


def test_lookup_in_long_texts_matches_the_twin():
    chance = random.Random(0)
    histories = [chance.choices(range(6), k=length) for length in (2, 40, 2049, 17000)]
    corpus = chance.choices(range(-1, 6), k=9000)
    ours, twin = (
        drafts_by(platform, histories, [6] * 4, Lookup(2, 12, False), corpus)
        for platform in (kernels(), references())
    )
    assert ours == twin
    assert all(ours)


@pytest.mark.parametrize("heat", [0.0, 2.0])
def test_a_draw_among_some_tokens_has_their_noise_in_the_whole_vocabulary(heat):
    names, logits = integers(range(3, 9000, 4)), normal(6, 9000)
    whole = torch.full_like(logits, -torch.inf).index_copy(1, names.long(), logits[:, names])
    settings = (
        Draws(integers([0] * 6), integers(range(6))),
        floats([heat]),
        integers([[1, 2]]),
        None,
    )
    results = [integers([0] * 6) for _ in range(3)]
    kernels().draw(whole, *settings, results[0])
    kernels().draw(logits[:, names], *settings, results[1], names)
    references().draw(logits[:, names], *settings, results[2], names)
    assert results[0].tolist() == results[1].tolist() == results[2].tolist()
