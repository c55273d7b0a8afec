"""What a rank's weights take at any parallel sizes, and the sizes at which they fit.

It copies a model without weights, and cuts the copies by the rules that cut the real one.
"""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from stepgraph.config import EngineConfig
from stepgraph.config.parallel import MAX_RANKS
from stepgraph.kernels.host_math import cdiv
from stepgraph.models.backbone import Backbone, is_built_in
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.loading.sizes import least_weight_bytes
from stepgraph.models.registry import build_model
from stepgraph.models.sharding.pipeline_parallel import keep_stage
from stepgraph.runtime.distributed.sharding import shard_model
from stepgraph.runtime.distributed.topology import Group, Topology
from stepgraph.runtime.planning.plan import Plan

_GPUS_PER_HOST = 8
"""Tensor parallelism is slow across hosts, so more GPUs than this form stages."""


@dataclass(frozen=True)
class RankSizes:
    """The least that a rank's weights take, in bytes."""

    plan: Plan
    whole: Backbone
    """The model, neither sharded nor loaded. It is left as it is."""
    stored_bits: Mapping[str, int] = field(default_factory=dict)
    draft_bytes: int = 0
    """At the engine's own parallel sizes. More ranks would each hold less."""

    def of_model(self, model: Backbone) -> int:
        plan = self.plan
        size = least_weight_bytes(model, plan.dtype, plan.quantization, self.stored_bits)
        return size + self.draft_bytes

    def of_rank(self, config: EngineConfig, stage: int) -> int | None:
        """None if the model cannot be split so. The ranks of one stage hold equally much."""
        plan = self.plan
        if config.world_size == 1:
            return self.of_model(self.whole)
        if config.ranks_per_replica > 1 and not _can_be_split(self.whole):
            return None
        model = self._copy_of_whole()
        try:
            if config.pipeline_parallel_size > 1:
                assert isinstance(model, CausalLM)
                like = torch.empty(0, dtype=plan.dtype, device="cpu")
                keep_stage(
                    model, stage, config.pipeline_parallel_size, plan.limits.vocab_size, like
                )
            shard_model(model, plan, _first_rank(config))
        except ValueError:
            return None
        return self.of_model(model)

    def _copy_of_whole(self) -> Backbone:
        """It shares the buffers, since RoPE's tables can take seconds to compute."""
        if not is_built_in(self.plan.model_class):  # it may hold what cannot be copied
            return build_model(self.plan.model_class, self.plan.model_config)
        return copy.deepcopy(self.whole, {id(x): x for x in self.whole.buffers()})


def splits_that_fit(config: EngineConfig, sizes: RankSizes, room: int) -> list[EngineConfig]:
    """The one with the fewest stages. After it comes a pipeline alone, if that takes fewer GPUs."""
    widest = 1
    for num_shards in range(2, max(_GPUS_PER_HOST, config.tensor_parallel_size) + 1):
        split = _with_sizes(config, sizes.plan, num_shards, 1)
        size = sizes.of_rank(split, 0) if split else None
        if split and size is not None:
            widest = num_shards
            if size <= room:
                pipeline = _shortest_pipeline(config, sizes, room, 1, num_shards - 1)
                return [split, pipeline] if pipeline else [split]
    pipeline = _shortest_pipeline(config, sizes, room, widest)
    return [pipeline] if pipeline else []


def _shortest_pipeline(
    config: EngineConfig,
    sizes: RankSizes,
    room: int,
    num_shards: int,
    max_stages: int = MAX_RANKS,
) -> EngineConfig | None:
    one_stage = _with_sizes(config, sizes.plan, num_shards, 1)
    total = sizes.of_rank(one_stage, 0) if one_stage else None
    if total is None:
        return None
    min_stages = max(2, cdiv(total, max(room, 1)))
    for num_stages in range(min_stages, max_stages + 1):
        split = _with_sizes(config, sizes.plan, num_shards, num_stages)
        if split is None:
            break
        # The last stage first, since it has the LM head and is often the largest.
        stage_sizes = (sizes.of_rank(split, stage) for stage in reversed(range(num_stages)))
        too_large = next((x for x in stage_sizes if x is None or x > room), 0)
        if too_large is None:  # there are too few layers
            break
        if not too_large:
            return split
    return None


def _with_sizes(
    config: EngineConfig, plan: Plan, num_shards: int, num_stages: int
) -> EngineConfig | None:
    """None if the other arguments or the model rule these sizes out."""
    try:
        split = dataclasses.replace(
            config,
            tensor_parallel_size=num_shards,
            pipeline_parallel_size=num_stages,
            distributed_executor_backend=None,
            devices=None,
        )
        split.refuse(plan.model_class.unsupported_arguments, "this model")
    except ValueError:
        return None
    return None if plan.pooling and num_stages > 1 else split


def _can_be_split(model: Backbone) -> bool:
    return isinstance(model, CausalLM) and model.supports_sharding


def _first_rank(config: EngineConfig) -> Topology:
    def group(size: int) -> Group | None:
        return Group(tuple(range(size)), 0) if size > 1 else None

    num_expert_ranks = config.tensor_parallel_size * config.data_parallel_size
    return Topology(
        tensor_group=group(config.tensor_parallel_size),
        expert_group=group(num_expert_ranks) if config.enable_expert_parallel else None,
    )
