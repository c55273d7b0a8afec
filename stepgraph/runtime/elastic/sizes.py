"""Which numbers of replicas the experts allow, and the settings of the ranks that join."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from stepgraph.config import EngineConfig, EPLBConfig
from stepgraph.kernels.host_math import cdiv


def require_slots(
    config: EngineConfig, num_replicas: int, num_experts: int, num_slots: int
) -> None:
    """`config` is the one that the engine started with, and `num_slots` is each rank's."""
    num_ranks = num_replicas * config.ranks_per_replica
    if num_ranks * num_slots >= num_experts:
        return
    num_redundant = cdiv(num_experts, num_ranks) * config.world_size - num_experts
    raise ValueError(
        f"new_data_parallel_size={num_replicas} leaves room for {num_ranks * num_slots} of a "
        f"layer's {num_experts} experts, since a rank's memory is laid out for {num_slots}. To "
        f'shrink that far, start with eplb_config={{"num_redundant_experts": {num_redundant}}}'
    )


def config_of_new_ranks(
    config: EngineConfig, num_replicas: int, num_experts: int, num_slots: int, generation: int
) -> EngineConfig:
    """They get as many slots as the others have. `generation` differs for each change."""
    num_redundant = num_replicas * config.ranks_per_replica * num_slots - num_experts
    eplb_config = replace(config.eplb_config or EPLBConfig(), num_redundant_experts=num_redundant)
    # With the same seed, a replica would repeat the samples of the last one that had its index.
    (seed,) = np.random.SeedSequence([config.seed, generation]).generate_state(1)
    return replace(config, data_parallel_size=num_replicas, eplb_config=eplb_config, seed=int(seed))


def config_of_rank(config: EngineConfig, rank: int) -> EngineConfig:
    """Replicas get a folder each for their dumps, since their ranks all count from 0."""
    compilation = config.compilation_config
    replica = rank // config.ranks_per_replica
    if replica and compilation.debug_dump_path:
        path = Path(compilation.debug_dump_path, f"replica_{replica}")
        compilation = replace(compilation, debug_dump_path=str(path))
    return replace(config, compilation_config=compilation)
