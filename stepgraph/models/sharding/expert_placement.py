"""Where a layer's experts are, when load balancing can move them.

A *logical* expert is the checkpoint's. A *physical* one is a slot for an expert's weights, and
those are numbered through the ranks in turn.

A *placement* is an integer array [num_ranks, num_slots] of the logical expert in each slot. Every
expert has at least one copy, and no rank has two of one.
"""

import numpy as np
import torch

from stepgraph.models.layers.moe import Experts
from stepgraph.models.sharding.shard import Shard

EMPTY_SLOT = -1
"""For a slot without weights, in a placement that experts move from."""
NUM_COLUMNS = 64
"""Of the table of each expert's copies. It is fixed, so that no shape depends on the ranks."""


def initial_placement(num_experts: int, num_redundant: int, num_ranks: int) -> np.ndarray:
    """Each rank has consecutive experts, so that it reads one range of a checkpoint's stack."""
    num_slots, remainder = divmod(num_experts + num_redundant, num_ranks)
    if num_slots > num_experts:
        raise ValueError(
            f"num_redundant_experts can be at most {num_experts * (num_ranks - 1)}, at which each "
            f"of the {num_ranks} ranks has all {num_experts} experts"
        )
    if remainder:
        raise ValueError(
            f"{num_ranks} ranks cannot share {num_experts} experts and {num_redundant} redundant "
            f"ones evenly; num_redundant_experts={num_redundant + num_ranks - remainder} works"
        )
    first_experts = np.arange(num_ranks) * num_experts // num_ranks
    return (first_experts[:, None] + np.arange(num_slots)) % num_experts


def physical_ids(placement: np.ndarray, num_experts: int, replica: int) -> np.ndarray:
    """[num_experts, NUM_COLUMNS] int32: each expert's copies, repeated to fill its row.

    Each replica starts at another copy, so that the first tokens of all do not go to one.
    """
    by_expert = np.argsort(placement, axis=None, kind="stable")
    num_copies = np.bincount(placement.ravel(), minlength=num_experts)
    first_copy = num_copies.cumsum() - num_copies
    copies = (np.arange(NUM_COLUMNS) + replica) % num_copies[:, None]
    return by_expert[first_copy[:, None] + copies].astype(np.int32)


def add_expert_map(layer: Experts) -> None:
    """Make the layer map and count its tokens' experts. Call it before loading."""
    shape = (layer.num_experts, NUM_COLUMNS)
    layer.physical_ids = torch.empty(shape, dtype=torch.int32, device="cpu")
    layer.expert_load = torch.zeros(layer.num_experts, dtype=torch.int64, device="cpu")


def apply_placement(
    shard: Shard, path: str, layer: Experts, placement: np.ndarray, rank: int, replica: int
) -> None:
    """Send tokens and a checkpoint's tensors to the slots of `placement`. It moves no weights."""
    assert layer.physical_ids is not None
    table = torch.from_numpy(physical_ids(placement, layer.num_experts, replica))
    layer.physical_ids.copy_(table, non_blocking=layer.physical_ids.is_cuda)
    layer.num_physical_experts = placement.size
    hold_experts(shard, path, layer, placement[rank].tolist())


def hold_experts(shard: Shard, path: str, layer: Experts, expert_ids: list[int]) -> None:
    """Record the logical expert in each of this rank's slots, for loading and weight updates."""
    shard.absent.update(f"{path}.{expert}" for expert in range(layer.num_experts))
    shard.absent.difference_update(f"{path}.{expert}" for expert in expert_ids)
    layer.gate_up_proj.expert_ids = expert_ids
    layer.down_proj.expert_ids = expert_ids
