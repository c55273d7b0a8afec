import pytest

from stepgraph import CUDAGraphMode
from stepgraph.graphs.keys import GraphPolicy, SplitThresholds, default_capture_sizes

SIZES = [*default_capture_sizes(2048), 8192]


def test_padding_is_bounded_and_only_large_steps_go_without_a_graph():
    policy = GraphPolicy(CUDAGraphMode.FULL, SIZES, {1: 1024})
    for tokens in range(1, 8193):
        forward, _ = policy.keys_for(tokens, 1, decode=False, level=0, separate_sampler=False)
        assert tokens <= forward.num_tokens <= max(64, tokens * 1.25)
        assert forward.graphed == (not 2048 < tokens <= 8192 - 256)


@pytest.mark.parametrize("mode", CUDAGraphMode)
@pytest.mark.parametrize("max_rows", [5, 100, 3000])
def test_warming_up_covers_every_graph_that_a_step_can_ask_for(mode, max_rows):
    policy = GraphPolicy(mode, SIZES, {1: max_rows, 4: 5}, (), True, allows_last_tokens=True)
    steps = [(rows, rows, True) for rows in range(1, max_rows + 1)]
    steps += [(rows + 2, rows, True, 4) for rows in range(1, 6)]
    steps += [(tokens, min(tokens, max_rows), False) for tokens in range(1, 8193)]
    steps += [(tokens, 1, False) for tokens in range(1, 8193, 7)]
    asked = {
        key
        for step in steps
        for separate_sampler in (0, 1)
        for shares in {False, step[1] > 1}
        for needs_all in (False, True)
        for key in policy.keys_for(
            *step,
            level=1,
            separate_sampler=separate_sampler,
            shares_prefixes=shares,
            needs_all_hidden_states=needs_all,
        )
    }
    assert {key for key in asked if key.graphed} <= set(
        policy.all_keys([0, 1], separate_sampler=True)
    )


@pytest.mark.parametrize("sizes", [SIZES, [100, 300, 2048]])
def test_a_forward_on_last_tokens_prepares_every_row_that_the_sampler_reads(sizes):
    policy = GraphPolicy(CUDAGraphMode.FULL, sizes, {1: 1024}, allows_last_tokens=True)
    options = {"level": 0, "separate_sampler": False, "needs_all_hidden_states": False}
    for tokens in (2000, 3000):
        steps = [policy.keys_for(tokens, rows, False, **options) for rows in range(1, 1025)]
        assert all(forward.num_rows >= sampler.num_rows for forward, sampler in steps)
        assert {forward.last_tokens_only for forward, _ in steps} == {True, False}


def test_shared_prefixes_take_no_more_graphs():
    plain, sharing = (
        GraphPolicy(CUDAGraphMode.FULL, SIZES, {1: 1024}, shares_prefixes=x).all_keys([0, 1], False)
        for x in (False, True)
    )
    assert {key._replace(shares_prefixes=False) for key in sharing} == set(plain)
    assert len(sharing) == len(plain)


def test_a_step_splits_by_its_padded_size_and_needs_no_more_graphs():
    sizes = [1, 16, 32, 64]
    plain = GraphPolicy(CUDAGraphMode.FULL, sizes, {1: 64})
    policy = GraphPolicy(
        CUDAGraphMode.FULL, sizes, {1: 64}, split_thresholds=SplitThresholds(0, 32)
    )
    assert [policy.forward_key(x, x, decode=True).split for x in (1, 2)] == [False, True]
    assert [policy.forward_key(x, 1, decode=False).split for x in (16, 17, 999)] == [0, 1, 1]
    assert not plain.forward_key(999, 1, decode=False).split
    assert len(policy.all_keys([0], True)) == len(plain.all_keys([0], True))
