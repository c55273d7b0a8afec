"""The MoE operations on a shard of the experts. tests/runtime/distributed has real replicas."""

import torch

from stepgraph.kernels.linear.ops import WeightArguments
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.moe.expert_parallel import ExpertShard
from stepgraph.kernels.moe.ops import ComputeCall, RouteCall
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.moe.routed_tokens import local_ids
from stepgraph.kernels.op_arguments import pack


def test_other_ranks_experts_have_no_local_id():
    topk_ids = torch.tensor([[0, 2, 4], [3, -1, 1]])
    assert local_ids(topk_ids, first=2, count=2).tolist() == [[-1, 0, -1], [1, -1, -1]]


def test_the_shards_results_add_up_to_the_whole_layers():
    generator = torch.Generator().manual_seed(0)
    x, logits, gate_up, down = (
        torch.randn(shape, generator=generator) for shape in ((5, 8), (5, 4), (4, 6, 8), (4, 8, 3))
    )
    route = RouteCall(logits, None, torch.zeros(5).int(), Routing(2), "torch", run_after=[])
    topk_ids, topk_weights = torch.ops.stepgraph.moe_route(*pack(route))

    def compute(first, count, addend=None):
        call = ComputeCall(
            x=x,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            gate_up=WeightArguments(UNQUANTIZED, gate_up[first : first + count]),
            down=WeightArguments(UNQUANTIZED, down[first : first + count]),
            activation="silu",
            shard=ExpertShard(first if count < 4 else None),
            platform="torch",
            factor=0.5,
            first_addend=addend,
        )
        return torch.ops.stepgraph.moe_compute(*pack(call))

    torch.testing.assert_close(compute(0, 2, addend=x) + compute(2, 2), compute(0, 4, addend=x))
