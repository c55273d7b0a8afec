"""Wiring tensor, pipeline and expert parallelism."""

import torch

from stepgraph.models.layers.moe import Experts
from stepgraph.models.sharding.pipeline_parallel import PipelineBuffers, keep_stage
from stepgraph.runtime.builder import BuildContext, DeviceResources, ExplainSections, FeatureBuilder
from stepgraph.runtime.distributed.pipeline import PipelineStage
from stepgraph.runtime.distributed.sharding import naming_model_in_errors, shard_model
from stepgraph.runtime.distributed.topology import Group
from stepgraph.runtime.engine.feature import Feature


class ParallelBuilder(FeatureBuilder):
    """Cuts the model down to this rank's part, before any weight is read."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.world_size > 1 or context.topology.replica_group is not None

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        model = context.model
        topology = context.topology
        has_experts = any(isinstance(module, Experts) for module in model.modules())
        if context.config.enable_expert_parallel and not has_experts:
            raise ValueError("enable_expert_parallel needs a model with experts")

        self._pipeline_buffers = None
        with naming_model_in_errors(context.config.model):
            if topology.replica_group and not model.supports_sharding:
                raise ValueError("it runs on transformers' code; data_parallel_size works for it")
            if topology.pipeline_group:
                self._pipeline_buffers = self._keep_own_stage(topology.pipeline_group)
                context.wiring.single_group_reason = "pipeline stages must allocate alike"
            shard_model(model, context.plan, topology)

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        stages = self.context.topology.pipeline_group
        if stages is None or self._pipeline_buffers is None:
            return []
        return [PipelineStage(stages, self._pipeline_buffers, resources.tables)]

    def explain(self) -> ExplainSections:
        topology = self.context.topology
        groups = {
            "shares tensors among": topology.tensor_group,
            "stages": topology.pipeline_group,
            "agrees on steps among": topology.lockstep_group,
        }
        lines: list[tuple[str, ...]] = []
        for name, group in groups.items():
            if group:
                backend = "by NCCL" if group.process_groups.nccl else "by gloo"
                lines.append((name, f"ranks {list(group.ranks)},", backend))
        peers = topology.lockstep_group  # elastic scaling changes its size
        num_replicas = peers.size if peers else self.context.config.data_parallel_size
        if num_replicas > 1:
            lines.append(("replica", f"{topology.replica_index} of {num_replicas}"))
        return {"Parallelism": lines}

    def _keep_own_stage(self, stages: Group) -> PipelineBuffers:
        plan = self.context.plan
        residual_size = plan.model_class.residual_size(plan.model_config)
        shape = (plan.limits.max_num_batched_tokens, residual_size)
        like = torch.empty(shape, dtype=plan.dtype, device=plan.device)
        return keep_stage(
            self.context.causal_lm, stages.index, stages.size, plan.limits.vocab_size, like
        )
