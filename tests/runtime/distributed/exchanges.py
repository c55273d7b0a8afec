"""What every rank checks of the experts' exchange under torchrun: alone, and then in engines."""

import contextlib
import dataclasses
import datetime
import gc
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from stepgraph.graphs import dispatch
from stepgraph.kernels.linear.ops import WeightArguments
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.moe.exchange_buffers import ExchangeLimits
from stepgraph.kernels.moe.expert_parallel import ExchangeGroups, ExpertExchange, ExpertShard
from stepgraph.kernels.moe.ops import ComputeCall
from stepgraph.kernels.op_arguments import pack
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.distributed import dual_batch, topology
from stepgraph.runtime.distributed.hosts import groups_across_hosts
from tests.engines import DEVICE
from tests.runtime.distributed.ranks import check, torchrun

TIMEOUT = datetime.timedelta(seconds=200)
NUM_TOKENS, HIDDEN, NUM_EXPERTS, TOP_K = 33, 2048, 8, 2


def launch(count, *cases):
    """A case is None for `check_bytes`, or a folder and the arguments of `check_engine`."""
    printed = torchrun(count, __name__, json.dumps(cases, default=str))
    assert printed.count("agrees") == count * len(cases)


def group_across(num_hosts):
    """As if the ranks, each a replica, were on so many hosts."""
    ranks = np.arange(dist.get_world_size())
    hosts = [str(host) for host in ranks * num_hosts // len(ranks)]
    members = groups_across_hosts(ranks[None], hosts, [{host} for host in hosts])
    return topology._make_groups(members, TIMEOUT)


def bytes_written():
    """Linux's count for this process, in which gloo's sockets are."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def check_bytes():
    """One layer gives the whole layer's result, and its sockets carry only the rows it must."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=TIMEOUT)
    rank, world = dist.get_rank(), dist.get_world_size()
    replicas = topology._make_groups(np.arange(world)[None], TIMEOUT)
    count = NUM_EXPERTS // world
    torch.manual_seed(0)
    gate_up, down = torch.randn(NUM_EXPERTS, 8, HIDDEN) / 40, torch.randn(NUM_EXPERTS, HIDDEN, 4)
    x, weights = torch.randn(world, NUM_TOKENS, HIDDEN), torch.rand(world, NUM_TOKENS, TOP_K)
    even = torch.rand(world, NUM_TOKENS, NUM_EXPERTS).topk(TOP_K).indices.int()
    skewed = torch.arange(TOP_K).int().repeat(world, NUM_TOKENS, 1)  # all to the first rank
    idle = even.clone()
    idle[1:] = -1

    def compute(ids, experts, shard):
        matrices = [WeightArguments(UNQUANTIZED, weight[experts]) for weight in (gate_up, down)]
        call = ComputeCall(x[rank], ids[rank], weights[rank], *matrices, "silu", shard, "torch")
        return torch.ops.stepgraph.moe_compute(*pack(call._replace(first_addend=x[rank])))

    for num_hosts in sorted({1, 2, world}):
        groups = ExchangeGroups(replicas, group_across(num_hosts))
        limits = ExchangeLimits(NUM_TOKENS, 4 * HIDDEN, TOP_K)
        exchange = ExpertExchange(groups, limits, torch.device("cpu"), False, TIMEOUT.seconds)
        shard = ExpertShard(exchange_id=exchange.id)
        own = slice(rank * count, (rank + 1) * count)
        for ids in (even, skewed, idle):
            expected = compute(ids, slice(None), ExpertShard())
            with exchange.splitting_layers():
                torch.testing.assert_close(compute(ids, own, shard), expected)

            replicas.barrier()
            before = bytes_written()
            torch.testing.assert_close(compute(ids, own, shard), expected)
            replicas.barrier()
            rows_sent = sum(replicas.all_gather_object(bytes_written() - before)) / (4 * HIDDEN)

            # A token is dispatched by the rank that has its source's place in the holder's host.
            host_size = world // num_hosts
            rows_inside = sum(
                holder % host_size != source % host_size
                for source in range(world)
                for row in ids[source].tolist()
                for holder in {expert // count for expert in row if expert >= 0}
            )
            rows_across = world * NUM_TOKENS * (num_hosts - 1)
            # Gloo's reduce-scatter is an all-reduce, which sends each row twice.
            most = 2 * rows_inside + 3 * rows_across
            assert 2 * (rows_inside + rows_across) <= rows_sent < 1.02 * most + 4, (rows_sent, most)
        exchange.close()


def check_engine(folder, hosts=1, two_forwards=None, **options):
    """`two_forwards` says how `enable_dbo` must split its steps."""
    join_ranks = phases.join_ranks

    def join_on_hosts(config):
        joined = join_ranks(config)
        if joined.lockstep_group is None or hosts == 1:
            return joined
        return dataclasses.replace(joined, cross_host_group=group_across(hosts))

    def spy(owner, name):
        original = getattr(owner, name)
        return spies.enter_context(
            mock.patch.object(owner, name, autospec=True, side_effect=original)
        )

    with contextlib.ExitStack() as spies:
        spies.enter_context(mock.patch.object(phases, "join_ranks", join_on_hosts))
        splits = spy(dual_batch.DualBatchForward, "__call__")
        halves = spy(dual_batch.HalfBatches, "prepare")
        graphs = spy(dispatch.GraphDispatcher, "capture_missing")
        check(folder, **options)

    # Ranks that share a GPU have no NCCL, so only peer memory keeps an exchange in the graph.
    needs_nccl = hosts > 1 or options.keys() & {"tensor_parallel_size", "all2all_backend"}
    if DEVICE == "cuda" and not needs_nccl:
        captured = [
            x for call in graphs.call_args_list for x in call.args[0].captured_graphs.values()
        ]
        assert {graph.num_segments for graph in captured} == {1}

    if options.get("enable_dbo"):
        keys = [call.args[1] for call in splits.call_args_list]
        assert {key.decode for key in keys} == {False, True}
        assert halves.called == two_forwards
        of_each_rank = [None] * dist.get_world_size()
        dist.all_gather_object(of_each_rank, keys)
        peer = (dist.get_rank() + dist.get_world_size() // 2) % dist.get_world_size()
        assert keys == of_each_rank[peer]


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        try:
            check_bytes() if case is None else check_engine(case[0], **case[1])
        except BaseException as error:
            error.add_note(f"in {case}, on rank {os.environ['RANK']}")
            raise
        print("agrees", flush=True)
        gc.freeze()
