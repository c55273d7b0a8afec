"""How many blocks the KV cache can have."""

import logging

import torch

from stepgraph.config import EngineConfig
from stepgraph.graphs.keys import StepKey
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.plan import Plan
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.runner.runner import ModelRunner
from stepgraph.runtime.sampling.stage import CUSTOM
from stepgraph.runtime.speculation.drafter import Drafter

logger = logging.getLogger("stepgraph")

_GRAPH_BYTES_A_LAYER = 96 * 2**10
"""What the driver keeps for a layer's kernels in one graph, with room to spare."""
_SLACK_BYTES = 256 * 2**20
"""For kernels that load later, wide logprobs, and the allocator's rounding."""


def count_cache_blocks(
    cache: KVCache,
    runner: ModelRunner,
    drafters: list[Drafter],
    budget: MemoryBudget,
    config: EngineConfig,
    plan: Plan,
    topology: Topology,
) -> int:
    """The cache gets what is left after the largest step and all graphs still to be captured."""
    limits, levels = plan.limits, runner.sampler.levels
    if plan.device.type == "cuda":
        torch.cuda.empty_cache()
        budget.count("compiler")
        # The built-in stages take little, and need not be compiled yet. A user's may take a lot.
        level = CUSTOM if CUSTOM in levels else None
        largest = StepKey(limits.max_num_batched_tokens, limits.max_num_seqs, False, level, False)
        largest = largest._replace(variant=len(runner.variants) - 1)
        runner.dummy_run(largest)
        for drafter in drafters:
            drafter.dummy_run(largest)
        activations = budget.count("activations")
        if plan.graphs.sizes:
            share = 1 if level else plan.graphs.sizes[-1] / limits.max_num_batched_tokens
            runner.graphs.pool_bytes = int(activations * share)
            forwards = sum(key.tokens > 0 for key in plan.graphs.all_keys(levels, split=True))
            forwards *= 2 * len(runner.variants) - 1  # adapters double a layer's kernels
            kernels = forwards * cache.num_layers * _GRAPH_BYTES_A_LAYER
            budget.shares["graphs (reserved)"] = runner.graphs.pool_bytes + kernels
        budget.shares["slack"] = _SLACK_BYTES + len(cache.tensors) * 2**21

    num_blocks = budget.cache_blocks(config, limits, cache.block_bytes)
    if topology.model:  # the ranks' schedulers must decide alike
        num_blocks = -topology.model.largest([-num_blocks])[0]
    budget.shares["KV cache"] = num_blocks * cache.block_bytes
    if limits.longest_in(num_blocks) < limits.max_model_len and not config.num_gpu_blocks_override:
        logger.warning(
            "the KV cache holds %d tokens, fewer than max_model_len=%d: requests end there",
            limits.longest_in(num_blocks),
            limits.max_model_len,
        )
    return num_blocks
