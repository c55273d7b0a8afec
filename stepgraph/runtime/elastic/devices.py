"""Which GPU each rank has or will have, and so how many replicas there can be."""

import torch

from stepgraph.config import EngineConfig
from stepgraph.runtime.executors.processes import count_cores, worker_environment
from stepgraph.runtime.executors.worker_setup import rank_devices

_MAX_RANKS_ON_FEW_CORES = 8


class RankDevices:
    """Owns the GPU of every rank up to the largest size. Without GPUs, each is None."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._environment = worker_environment(config.world_size)
        first = rank_devices(config)
        self.gpus: list[int | None]
        if first[0] is None:
            self.gpus = [None] * max(len(first), count_cores(), _MAX_RANKS_ON_FEW_CORES)
        else:
            self.gpus = list(config.devices or range(torch.cuda.device_count()))
        self.max_replicas = len(self.gpus) // config.ranks_per_replica

    def require_room(self, num_replicas: int) -> None:
        if num_replicas <= self.max_replicas:
            return
        limit = f"there are {len(self.gpus)} GPUs"
        if self.gpus[0] is None:
            limit = f"this host runs at most {len(self.gpus)} on its cores"
        elif self._config.devices:
            limit = f"devices names a GPU for only {len(self.gpus)}"
        num_ranks = num_replicas * self._config.ranks_per_replica
        raise ValueError(
            f"new_data_parallel_size={num_replicas} needs {num_ranks} ranks, and {limit}"
        )

    def environment(self, rank: int) -> dict[str, str]:
        """Every rank's GPU is cuda:0 to it, since compiled code holds the device's index."""
        # NCCL's watchdog would end a rank whose new peer has died. The parent finds hangs.
        variables = self._environment | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
        if (gpu := self.gpus[rank]) is not None:
            visible = self._environment.get("CUDA_VISIBLE_DEVICES")
            names = visible.split(",") if visible else [*map(str, range(torch.cuda.device_count()))]
            names.insert(0, names.pop(gpu))
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
        return variables

    def share_of_free_memory(self, rank: int, free_bytes: int, first_new_rank: int) -> int | None:
        """It leaves as much to each rank of that GPU that has yet to be built, now or later."""
        if self.gpus.count(self.gpus[rank]) == 1 or self.gpus[rank] is None:
            return None
        return free_bytes // self.gpus[first_new_rank:].count(self.gpus[rank])
