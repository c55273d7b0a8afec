import collections

import numpy as np
import pytest

from stepgraph import Proposer
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from tests.engines import greedy, prompts_of, run, small_llm, tokens_of
from tests.runtime.speculation.drafters import acceptance


def time_for(draft_policy, accepted_at, steps):
    """Tokens and time, in plain steps, with three steps in flight."""
    in_flight, tokens, time = collections.deque(), 0, 0.0
    for step in range(steps):
        drafts = draft_policy.next_query_len(1, only_decodes=True) > 1
        in_flight.append(accepted_at(step) if drafts else None)
        tokens, time = (
            tokens + 1 + (in_flight[-1] or 0),
            time + (draft_policy.costs[0] if drafts else 1),
        )
        if len(in_flight) == 3 and (accepted := in_flight.popleft()) is not None:
            draft_policy.observe(np.array([3]), np.array([1 + accepted]))
    return tokens, time


@pytest.mark.parametrize("cost", [1.05, 1.25, 1.6])
def test_drafts_that_are_never_accepted_lose_little(cost):
    tokens, time = time_for(DraftLengthPolicy(4, [cost]), lambda step: 0, 4000)
    assert tokens < time < 1.015 * tokens


def test_good_drafts_go_on_through_bad_luck_and_come_back_after_many_rejections():
    tokens, _ = time_for(DraftLengthPolicy(4, [1.25]), lambda step: 3 * (step % 10 < 3), 1000)
    assert tokens > 1890
    tokens, _ = time_for(DraftLengthPolicy(4, [1.25]), lambda step: 3 * (step >= 2000), 3000)
    assert tokens > 3000 + 3 * 700


def test_large_batches_and_hopeless_costs_get_no_drafts():
    draft_policy = DraftLengthPolicy(4, [1.1, 4.2])
    query_lens = [
        draft_policy.next_query_len(rows, only_decodes=True) for rows in (1, 1, 2, 2, 3, 3, 1, 1)
    ]
    assert query_lens == [1, 4, 1, 1, 1, 1, 1, 4]


class Wrong(Proposer):
    def propose(self, tokens, most):
        return [0] * most


def test_an_engine_backs_off_by_default(tiny, llm):
    with small_llm(tiny, speculative_config={"model": Wrong}) as backing_off:
        ours, plain = (tokens_of(run(x, prompts_of(4), greedy(240))) for x in (backing_off, llm))
        assert ours == plain
        assert 0 < acceptance(backing_off)[0] < 3 * 240 / 5


def test_a_drafter_as_large_as_its_target_gets_a_warning(tiny, caplog):
    with small_llm(tiny, speculative_config={"model": tiny}) as llm:
        run(llm, prompts_of(4), greedy())
        assert acceptance(llm)[0] == 0
    assert "drafts would cost more" in caplog.text
