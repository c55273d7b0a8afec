"""What can be seen in one process."""

import numpy as np
import pytest
import torch

from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.registry import build_model, native_model_class
from stepgraph.models.sharding.pipeline_parallel import keep_stage
from stepgraph.models.sharding.tensor_parallel import RankGroup, shard_blocks
from stepgraph.outputs import RequestMetrics
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.managers import FullAttentionManager
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Order, Request, Sequence
from stepgraph.runtime.scheduler.scheduler import Scheduler
from tests.engines import greedy, run_python


def meta_model(folder):
    config = ModelConfig(Checkpoint(str(folder)).config())
    kind = native_model_class(config)
    return build_model(kind, ModelConfig(kind.read_config(config).fields, 64))


def test_a_ranks_shard_is_a_view_so_the_rest_of_the_file_is_never_read(tiny):
    model = meta_model(tiny)
    shard_blocks(model, RankGroup((0, 1, 2, 3), 3), 4, None)
    for name, shape, first in [
        ("q", (128, 64), 96 * 64),
        ("k", (64, 64), 32 * 64),
        ("o", (64, 128), 96),
    ]:
        stored = torch.zeros(shape)
        ((_, own),) = model.map_weights(f"model.layers.0.self_attn.{name}_proj.weight", stored)
        assert (own.data_ptr(), own.numel()) == (stored.data_ptr() + 4 * first, 32 * 64)


def test_too_many_ranks_are_refused(tiny):
    with pytest.raises(ValueError, match="3 ranks cannot share 4 attention heads"):
        shard_blocks(meta_model(tiny), RankGroup((0, 1, 2), 0), 4, None)
    with pytest.raises(ValueError, match="3 layers, too few for 4 stages"):
        keep_stage(meta_model(tiny), 0, 4, 517, torch.zeros(1, 64))


@pytest.mark.parametrize("stages", [2, 4])
def test_every_stage_of_a_pipeline_has_a_step_of_other_requests(stages):
    limits = Limits(99, 12, 64, 4, 9, num_pipeline_stages=stages)
    scheduler = Scheduler(KVCacheConfig(limits, (FullAttentionManager(0, limits),)), 999)
    in_flight = []
    for index in range(12):
        request = Request("", None, [1], 0, RequestMetrics(0), greedy())
        scheduler.add(Sequence(request, 0, np.ones(1, np.int32), 99, Order(0, True, index)))
    for turn in range(30):
        if step := scheduler.schedule():
            in_flight.append(step.slots)
        if turn > 2 * stages:
            assert [len(slots) for slots in in_flight] == [12 // stages] * stages
            assert len(set(np.concatenate(in_flight))) == 12
        if not step or len(in_flight) == stages:
            oldest = in_flight.pop(0)
            scheduler.append_tokens(oldest, np.ones_like(oldest))


@pytest.mark.gpu
def test_nccl_collectives_are_captured_and_replayed_in_a_group_of_one(checkpoint, tmp_path):
    code = """
        import os, sys, torch.distributed as dist
        from stepgraph.kernels import collectives
        from stepgraph.runtime.distributed import topology
        from tests.engines import *
        from tests.runtime.distributed.ranks import assert_same, job

        with small_llm(sys.argv[1], skip_tokenizer_init=True) as whole:
            expected = run(whole, *job())
        topology._MIN_GROUP_SIZE = 1
        dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 1), rank=0, world_size=1)
        llm = small_llm(sys.argv[1], compilation_config=3, skip_tokenizer_init=True,
                        distributed_executor_backend="external_launcher")
        assert dist.get_backend(collectives.process_groups[0,].nccl) == "nccl"
        assert_same(run(llm, *job()), expected)
        assert {x.num_segments for x in graphs_of(llm).values()} == {1}

        calls, communicate = [], collectives._communicate
        collectives._communicate = lambda *x: calls.append(x[0].__qualname__) or communicate(*x)
        llm.reset_prefix_cache()
        assert_same(run(llm, job()[0][:2], job()[1][:2]), expected[:2])
        llm.reset_prefix_cache()
        calls.clear()
        assert_same(run(llm, job()[0][:2], job()[1][:2]), expected[:2])
        assert not calls, "they are replayed"
        run(llm, prompts_of(*[2] * 8), greedy(2))
        assert {"all_reduce.<locals>.run", "all_gather_rows.<locals>.run"} <= set(calls)

        x, graph = torch.ones(4, 8, device="cuda"), torch.cuda.CUDAGraph()
        groups = collectives.process_groups[0,]
        collectives.reduce_scatter_rows(x, groups)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            y = collectives.reduce_scatter_rows(x, groups)
        x.fill_(3), graph.replay()
        assert y.eq(3).all()
        os._exit(0)
    """
    run_python(
        code,
        checkpoint("deepseek-v3"),
        tmp_path / "ranks",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
    )
