"""Cutting an engine's models down to this rank's part."""

import contextlib
from collections.abc import Iterator

import torch

from stepgraph.config import EngineConfig
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.moe import Experts
from stepgraph.models.sharding.pipeline_parallel import PipelineBuffers, keep_stage
from stepgraph.models.sharding.tensor_parallel import shard_blocks, shard_experts, shard_vocabulary
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.plan import Plan
from stepgraph.runtime.speculation.draft_loading import Draft


def keep_own_part(
    model: CausalLM, draft: Draft | None, config: EngineConfig, plan: Plan, topology: Topology
) -> PipelineBuffers | None:
    """Returns a pipeline stage's doors."""
    if config.enable_expert_parallel and not any(isinstance(x, Experts) for x in model.modules()):
        raise ValueError("enable_expert_parallel needs a model with experts")
    pipeline_buffers = None
    with _blaming(config.model):
        if topology.model and not model.can_be_shared:
            raise ValueError("it runs on transformers' code; data_parallel_size works for it")
        if stages := topology.stages:
            shape = plan.limits.max_num_batched_tokens, plan.model_config.stream_size
            like = torch.empty(shape, dtype=plan.dtype, device=plan.device)
            pipeline_buffers = keep_stage(
                model, stages.index, stages.size, plan.limits.vocab_size, like
            )
        _shard(model, plan, topology)
    if draft and config.speculative_config and topology.tensor:
        with _blaming(draft.config.model):
            if config.speculative_config.draft_tensor_parallel_size == 1:
                shard_vocabulary(
                    draft.model, topology.tensor, plan.limits.vocab_size
                )  # it may borrow
            else:
                _shard(draft.model, draft.plan, topology)
    return pipeline_buffers


def _shard(model: CausalLM, plan: Plan, topology: Topology) -> None:
    if topology.tensor:
        heads = plan.model_config.get("num_attention_heads")
        shard_vocabulary(model, topology.tensor, plan.limits.vocab_size)
        shard_blocks(model, topology.tensor, heads, plan.quantization)
    shard_experts(model, topology.tensor, topology.experts, topology.lockstep, plan.quantization)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name!r} cannot be split at these parallel sizes: {error}") from error
