"""Reading the experts' load from the counters on the device."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph.runtime.distributed.topology import Group
from stepgraph.runtime.eplb.layers import BalancedLayer
from stepgraph.runtime.runner.transfer import DeviceEvent


class LoadCounters:
    """The counters only ever grow, so the load of some steps is the difference of two snapshots."""

    def __init__(self, layers: Sequence[BalancedLayer]) -> None:
        self._counters = [layer.counters for layer in layers]
        self._sizes = [len(counters) for counters in self._counters]

    def snapshot(self) -> Tensor:
        """Queue a copy to the host behind the steps so far, without waiting for it."""
        counters = torch.cat(self._counters)
        return counters.to("cpu", non_blocking=counters.is_cuda)

    def load_between(self, start: Tensor, end: Tensor, group: Group) -> list[np.ndarray]:
        """Each layer's tokens by logical expert, summed over `group`. It waits for the device.

        A replica's tensor shards each count its tokens, which scales all loads alike.
        """
        DeviceEvent(self._counters[0].device).wait()
        load = end - start
        dist.all_reduce(load, group=group.process_groups.gloo)
        return [part.numpy() for part in load.split(self._sizes)]
