"""Finding the ranks that can map each other's GPU memory: in practice, those of one host."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch


def reachable_gpus() -> set[str]:
    """The UUIDs of the GPUs whose memory this rank's kernels can write."""
    own = torch.cuda.current_device()
    return {
        str(torch.cuda.get_device_properties(device).uuid)
        for device in range(torch.cuda.device_count())
        if device == own or torch.cuda.can_device_access_peer(own, device)
    }


def groups_across_hosts(
    members: np.ndarray, gpus: Sequence[str], reachable: Sequence[set[str]]
) -> np.ndarray:
    """Cut each row of `members` into hosts, and list the ranks that have the same place in each.

    All hosts get the same size: the largest at which each rank reaches the GPUs of its own. `gpus`
    and `reachable` are by rank. Returns [groups, hosts].
    """
    num_members = members.shape[1]

    def is_host_size(size: int) -> bool:
        return num_members % size == 0 and all(
            {gpus[peer] for peer in host} <= reachable[rank]
            for host in members.reshape(-1, size).tolist()
            for rank in host
        )

    host_size = max(filter(is_host_size, range(1, num_members + 1)))
    num_hosts = num_members // host_size
    return members.reshape(-1, num_hosts, host_size).swapaxes(1, 2).reshape(-1, num_hosts)


def all_gpus_are_peers() -> bool:
    """Whether each of this host's GPUs can write the memory of every other."""
    pairs = itertools.permutations(range(torch.cuda.device_count()), 2)
    return all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
