"""Split steps in one process, as one replica of a group of one. `test_exchange.py` has ranks."""

import dataclasses
import types
from unittest import mock

import pytest
import torch

from stepgraph.config.parallel import ParallelArguments
from stepgraph.kernels.platforms import find_platform
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.distributed import exchange
from stepgraph.runtime.distributed.half_batches import HalfBatches
from stepgraph.runtime.distributed.topology import Topology
from tests.engines import run, small_llm
from tests.runtime.distributed.ranks import DBO, assert_same, job
from tests.runtime.distributed.test_launched import COMPILED

pytestmark = pytest.mark.slow
ALONE = types.SimpleNamespace(size=1, index=0, all_reduce_max=list, all_gather_object=lambda x: [x])


def replica(folder):
    with (
        mock.patch.object(ParallelArguments, "replicas_share_experts", True),
        mock.patch.object(phases, "join_ranks", lambda config: Topology(lockstep_group=ALONE)),
    ):
        return small_llm(folder, **DBO | COMPILED)


@pytest.mark.parametrize("name", ["deepseek-v3.2", "gemma4-moe"])
def test_sparse_attention_and_cache_groups_in_halves(checkpoint, name):
    folder = checkpoint(name)
    with small_llm(folder) as whole:
        expected = run(whole, *job())
    spy = mock.patch.object(HalfBatches, "prepare", autospec=True, side_effect=HalfBatches.prepare)
    with replica(folder) as split, spy as prepare:
        assert_same(run(split, *job()), expected)
    assert {call.args[1].is_decode_step for call in prepare.call_args_list} == {False, True}


@pytest.mark.parametrize("capturable", [True, False])
def test_any_platform_with_cuda_graphs_keeps_the_exchange_in_them(monkeypatch, capturable):
    """Not only Triton's: the reference would break a user's graphs twice in each sparse layer."""
    monkeypatch.setattr(exchange, "ExpertExchange", mock.MagicMock())
    context = mock.MagicMock(model=torch.nn.Module(), topology=Topology(lockstep_group=ALONE))
    context.plan.device = torch.device("cuda")
    context.plan.platform = dataclasses.replace(find_platform("torch"), capturable=capturable)
    exchange.ExchangeBuilder(context)
    assert exchange.ExpertExchange.call_args.kwargs["uses_peer_memory"] is capturable
