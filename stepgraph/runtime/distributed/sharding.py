"""Cutting a model that has no weights yet down to this rank's shard."""

import contextlib
from collections.abc import Iterator

from stepgraph.models.backbone import Backbone
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.sharding.compressed_attention import shard_compressed_attention
from stepgraph.models.sharding.recurrent import shard_mixers
from stepgraph.models.sharding.tensor_parallel import shard_blocks, shard_experts, shard_vocabulary
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.planning.plan import Plan


def shard_model(model: Backbone, plan: Plan, topology: Topology) -> None:
    """Tensor parallelism and expert parallelism."""
    tensor_group = topology.tensor_group
    if tensor_group:
        assert isinstance(model, CausalLM), "the plan refuses to shard an encoder"
        num_heads = plan.model_config.get("num_attention_heads")
        shard_vocabulary(model, tensor_group, plan.limits.vocab_size)
        shard_blocks(model, tensor_group, num_heads, plan.quantization)
        shard_mixers(model, tensor_group, plan.quantization)
        shard_compressed_attention(model, tensor_group, plan.quantization)
    shard_experts(
        model, tensor_group, topology.expert_group, plan.quantization, plan.num_redundant_experts
    )


@contextlib.contextmanager
def naming_model_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name!r} cannot be split at these parallel sizes: {error}") from error
