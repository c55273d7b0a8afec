"""The placement policy, and the moves between two placements."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepgraph.models.sharding.expert_placement import EMPTY_SLOT, initial_placement
from stepgraph.runtime.eplb.policy import TOLERANCE, place_experts, rank_loads
from stepgraph.runtime.eplb.transfer import plan_moves


def random_shape(chance, num_experts):
    num_ranks = int(chance.integers(1, 9))
    return num_ranks, int(chance.integers(-(-num_experts // num_ranks), num_experts + 1))


def random_load(chance, num_experts):
    """From even to all on one expert, with ties and idle experts."""
    shares = chance.dirichlet(np.full(num_experts, chance.choice([0.05, 1, 50])))
    return chance.multinomial(chance.choice([0, 5, 10**6]), shares)


def after_moves(old, new):
    """The logical expert in each slot, once the moves have been carried out."""
    slots = np.full(new.shape, EMPTY_SLOT)
    num_ranks, num_slots = np.minimum(old.shape, new.shape)
    slots[:num_ranks, :num_slots] = old[:num_ranks, :num_slots]
    for move in plan_moves(old, new):
        assert slots[move.rank, move.slot] != new[move.rank, move.slot]
        assert move.source_rank == move.rank or not (
            move.rank < len(old) and new[move.rank, move.slot] in old[move.rank]
        )
        slots[move.rank, move.slot] = old[move.source_rank, move.source_slot]
    return slots


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32), num_experts=st.integers(1, 20))
def test_any_series_of_loads_and_sizes(seed, num_experts):
    chance = np.random.default_rng(seed)
    num_ranks, num_slots = random_shape(chance, num_experts)
    old = initial_placement(num_experts, num_ranks * num_slots - num_experts, num_ranks)
    for resizes in (False, False, True, False):
        shape = random_shape(chance, num_experts) if resizes else old.shape
        load = random_load(chance, num_experts)
        before = old.copy()
        new = place_experts(load, old, shape)

        assert (old == before).all()
        assert new.shape == shape
        assert set(new.flat) == set(range(num_experts))
        assert all(len(set(experts)) == len(experts) for experts in new)
        assert (after_moves(old, new) == new).all()

        loads = rank_loads(new, load)
        assert loads.sum() == pytest.approx(load.sum())
        busiest_copy = (load / np.bincount(new.ravel())).max()
        if new is not old:
            assert loads.max() <= (1 + TOLERANCE) * loads.mean() + busiest_copy
        if shape == old.shape:
            assert loads.max() <= rank_loads(old, load).max()
            assert all(move.source_rank != move.rank for move in plan_moves(old, new))
        old = new


def test_a_hot_expert_gets_the_spare_slots():
    load = np.array([900] + [100] * 12)
    old = initial_placement(13, 3, 4)
    new = place_experts(load, old)
    assert (new == 0).any(1).all()
    assert rank_loads(new, load).tolist() == [525] * 4
    assert len(plan_moves(old, new)) == 3
    assert place_experts(load, new) is new


def test_skewed_load_evens_out_and_noise_moves_nothing():
    chance = np.random.default_rng(0)
    shares = chance.dirichlet(np.full(256, 0.5))
    old = initial_placement(256, 32, 32)
    load = chance.multinomial(10**7, shares)
    new = place_experts(load, old)
    assert rank_loads(old, load).max() > 2 * load.sum() / 32
    assert rank_loads(new, load).max() < 1.03 * load.sum() / 32
    assert len(plan_moves(old, new)) < old.size / 2
    assert place_experts(chance.multinomial(10**7, shares), new) is new


def test_new_ranks_fetch_from_all_holders():
    old = np.array([[0, 1], [0, 1], [EMPTY_SLOT] * 2, [EMPTY_SLOT] * 2])
    moves = plan_moves(old, place_experts(np.ones(2), old))
    assert sorted(move.source_rank for move in moves) == [0, 0, 1, 1]


def test_too_few_slots_are_refused():
    with pytest.raises(ValueError, match="2 ranks of 3 slots cannot hold 8 experts"):
        place_experts(np.ones(8), initial_placement(8, 4, 4), (2, 3))
