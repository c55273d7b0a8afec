"""One rank's model, built and loaded without the other ranks."""

import torch

from stepgraph.config import EngineConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.registry import build_model
from stepgraph.models.sharding.pipeline_parallel import keep_stage
from stepgraph.models.sharding.tensor_parallel import RankGroup
from stepgraph.runtime.distributed.sharding import shard_model
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.planning.plan import make_plan
from stepgraph.runtime.weights.loading import load_model, read_model_config, stored_tensors


class Rank:
    """`arguments` are those of `LLM`."""

    def __init__(self, folder, shard=0, stage=0, **arguments):
        self.config = config = EngineConfig(model=str(folder), **{"dtype": "bfloat16"} | arguments)
        self.checkpoint = Checkpoint(config.model)
        self.plan = plan = make_plan(config, read_model_config(self.checkpoint, config))
        self.model = build_model(plan.model_class, plan.model_config)
        if config.pipeline_parallel_size > 1:
            sizes = config.pipeline_parallel_size, plan.limits.vocab_size
            keep_stage(self.model, stage, *sizes, torch.empty(0, dtype=plan.dtype))
        if config.tensor_parallel_size > 1:
            group = RankGroup(tuple(range(config.tensor_parallel_size)), shard)
            experts = group if config.enable_expert_parallel else None
            shard_model(self.model, plan, Topology(tensor_group=group, expert_group=experts))

    def tensors(self):
        return stored_tensors(self.checkpoint, "auto")

    @torch.no_grad()
    def load(self):
        """The bytes that its tensors then take."""
        load_model(self.model, self.tensors(), self.config, self.plan, {})
        return sum(x.nbytes for x in (*self.model.parameters(), *self.model.buffers()))
