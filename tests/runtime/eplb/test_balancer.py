"""When the balancer reads the load and commits a move, on one rank whose peer is a stand-in."""

import threading
import types

import numpy as np
import pytest

from stepgraph.config import EPLBConfig
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.layers.moe import Experts
from stepgraph.models.sharding.expert_placement import add_expert_map
from stepgraph.runtime.eplb import balancer, load, mover
from stepgraph.runtime.eplb.layers import BalancedLayer

PLACEMENT = np.array([[0], [1]])


class Peer:
    """A group of two. `flags` are what the other rank brings to the all-reduce."""

    index = 0
    process_groups = types.SimpleNamespace(gloo=None, nccl=None, control=None)

    def __init__(self):
        self.flags = [0, 0]

    def all_reduce_max(self, values):
        return list(map(max, values, self.flags))


@pytest.mark.parametrize(("window_size", "step_interval"), [(1, 1), (2, 5), (4, 4), (7, 3), (6, 3)])
def test_each_rebalancing_sees_the_last_window(monkeypatch, window_size, step_interval):
    seen = []

    def stage_layer(layer, tokens, link):
        seen.append(tokens[0])
        return mover.StagedLayer(layer, PLACEMENT, {}, num_moves=0)

    monkeypatch.setattr(balancer, "stage_layer", stage_layer)
    monkeypatch.setattr(load.dist, "all_reduce", lambda *_, **__: None)
    experts = Experts(2, 8, 8, Routing(1))
    add_expert_map(experts)
    config = EPLBConfig(window_size=window_size, step_interval=step_interval, use_async=False)
    topology = types.SimpleNamespace(eplb_group=Peer(), pipeline_group=None, replica_index=0)
    layers = [BalancedLayer(None, "experts", experts, PLACEMENT)]
    feature = balancer.ExpertBalancer(config, layers, topology, after_move=None)

    tokens = [2**step for step in range(21)]
    for count in tokens:
        feature.before_every_step()
        experts.expert_load[0] += count
    ends = range(step_interval, 21, step_interval)
    assert seen == [sum(tokens[max(0, end - window_size) : end]) for end in ends]


@pytest.fixture
def background(monkeypatch):
    """A mover with one layer to move. Staging waits for `may_end`, and then reads `weights`."""
    state = types.SimpleNamespace(weights="old", committed=[], may_end=threading.Event())

    def stage_layer(layer, tokens, link):
        assert state.may_end.wait(60)
        return mover.StagedLayer(layer, PLACEMENT, {0: state.weights}, num_moves=1)

    monkeypatch.setattr(mover, "stage_layer", stage_layer)
    cpu = types.SimpleNamespace(type="cpu")
    state.mover = mover.BackgroundMover(cpu, lambda x: state.committed.append(x.fetched))
    state.mover.add([("layer", None)])
    yield state
    state.may_end.set()
    state.mover.close()


def finish(background):
    background.may_end.set()
    while background.mover.is_busy:
        background.mover.advance(Peer(), None)


def test_steps_go_on_until_every_rank_has_its_experts(background):
    peer = Peer()
    for _ in range(3):
        background.mover.advance(peer, None)
    background.may_end.set()
    peer.flags = [1, 0]
    for _ in range(1000):
        background.mover.advance(peer, None)
    assert not background.committed
    finish(background)
    assert background.committed == [{0: "old"}]


def test_experts_that_were_fetched_before_an_update_are_fetched_again(background):
    background.mover.advance(Peer(), None)
    background.may_end.set()
    background.mover.release_weights()
    background.weights = "new"
    finish(background)
    assert background.committed == [{0: "new"}]


def test_nothing_is_committed_if_only_another_rank_was_updated(background):
    peer = Peer()
    peer.flags = [0, 1]
    background.may_end.set()
    for _ in range(1000):
        background.mover.advance(peer, None)
    assert not background.committed
