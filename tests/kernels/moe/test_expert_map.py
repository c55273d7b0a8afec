import collections

import numpy as np
import pytest
import torch

from stepgraph.models.sharding.expert_placement import physical_ids
from tests.engines import DEVICE
from tests.kernels.steps import kernels, references

PLACEMENT = np.array([[0, 1, 2], [3, 1, 4], [1, 0, 5]])


@pytest.mark.parametrize(("num_tokens", "top_k"), [(1, 1), (7, 3), (200, 2)])
def test_tokens_reach_a_copy_of_their_expert_and_are_counted(num_tokens, top_k):
    generator = torch.Generator().manual_seed(num_tokens)
    topk_ids = torch.randint(-1, 6, (num_tokens, top_k), generator=generator).int().to(DEVICE)
    table = torch.from_numpy(physical_ids(PLACEMENT, 6, replica=1)).to(DEVICE)
    counts = collections.Counter(topk_ids.flatten().tolist())
    results = []
    for platform in (kernels(), references()):
        load = torch.full((6,), 2**40, device=DEVICE)
        mapped = platform.map_experts(topk_ids, table, load)
        assert (load - 2**40).tolist() == [counts[expert] for expert in range(6)]
        experts = np.append(PLACEMENT, -1)[mapped.cpu().numpy()]
        assert experts.tolist() == topk_ids.tolist()
        results.append(mapped)
    assert results[0].dtype == results[1].dtype == torch.int32
    assert torch.equal(*results)


def test_copies_share_the_tokens_of_a_step_and_those_of_the_replicas():
    def copies(num_tokens, replica):
        table = torch.from_numpy(physical_ids(PLACEMENT, 6, replica))
        topk_ids = torch.ones((num_tokens, 1), dtype=torch.int32)
        return references().map_experts(topk_ids, table, torch.zeros(6).long()).flatten().tolist()

    assert collections.Counter(copies(60, replica=0)) == {1: 20, 4: 20, 6: 20}
    assert [copies(1, replica) for replica in range(3)] == [[1], [4], [6]]
