"""Memory profiling: the KV cache gets what the largest step and the CUDA graphs leave."""

import contextlib
import logging

import torch

from stepgraph.graphs.keys import StepKey
from stepgraph.models.loading.progress import status_line
from stepgraph.runtime.assembly.template import RankTemplate
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.runner.cache_size import RECURRENT_STATE, count_blocks, count_state_entries
from stepgraph.runtime.runner.runner import ModelRunner

logger = logging.getLogger("stepgraph")

_GRAPH_BYTES_PER_LAYER = 96 * 2**10
"""What the CUDA driver keeps for a layer's kernels in one graph, with room to spare."""
_SLACK_BYTES = 256 * 2**20
"""For kernels that load later, and logprobs of many alternatives."""
_ALLOCATOR_ROUNDING_BYTES = 2**21


def allocate_kv_cache(
    context: BuildContext,
    builders: list[FeatureBuilder],
    resources: DeviceResources,
    runner: ModelRunner,
    template: RankTemplate | None,
) -> int:
    """Returns the number of blocks."""
    cache = resources.cache
    budget = resources.budget
    if template:  # a step would need the other replicas
        budget.usage |= template.step_memory
        resources.graphs.pool_bytes = template.graph_pool_bytes
    elif context.plan.device.type == "cuda":
        with status_line("Compiling kernels and measuring memory"):
            _profile(context.plan, builders, resources, runner)
        if max_replicas := context.topology.max_replicas:
            # A rank may get every replica's tokens, so a step grows at most as their number does.
            growth = max_replicas / context.config.data_parallel_size - 1
            step_bytes = budget.usage.get("activations", 0) + resources.graphs.pool_bytes
            budget.usage["more replicas (reserved)"] = int(growth * step_bytes)
    if states := cache.states:
        num_fitting = count_state_entries(budget, context.config, cache)
        num_entries = _least_of_all_ranks(context, num_fitting)
        states.allocate(num_entries, context.wiring.allocate_cache)
        budget.usage[RECURRENT_STATE] = num_entries * states.entry_bytes
    num_blocks = _least_of_all_ranks(context, count_blocks(budget, context.config, cache))
    budget.usage["KV cache"] = num_blocks * cache.block_bytes

    longest = cache.config.max_len_for_blocks(num_blocks)
    max_model_len = context.plan.limits.max_model_len
    if longest < max_model_len and not context.config.num_gpu_blocks_override:
        logger.warning(
            "the KV cache holds %d tokens, fewer than max_model_len=%d: requests end there",
            longest,
            max_model_len,
        )
    cache.allocate(num_blocks, context.wiring.allocate_cache)
    return num_blocks


def largest_step(plan: Plan, runner: ModelRunner) -> StepKey:
    return StepKey(
        num_tokens=plan.limits.max_num_batched_tokens,
        num_rows=plan.limits.max_num_seqs,
        decode=False,
        sampler_level=runner.head.profiled_level,
        graphed=False,
        variant=len(runner.variants) - 1,
        shares_prefixes=plan.graphs.shares_prefixes,
    )


def _least_of_all_ranks(context: BuildContext, count: int) -> int:
    """Their schedulers must decide alike."""
    ranks = context.topology.replica_group
    return min(ranks.all_gather_object(count)) if ranks else count


def _profile(
    plan: Plan, builders: list[FeatureBuilder], resources: DeviceResources, runner: ModelRunner
) -> None:
    budget = resources.budget
    torch.cuda.empty_cache()
    budget.measure("compiler")
    with resources.compiler.kernel_server or contextlib.nullcontext() as server:
        if server and runner.variants[0].compiled.is_new:
            runner.precompile(server)
            torch.cuda.empty_cache()

    largest = largest_step(plan, runner)
    largest_graph_bytes = 0
    if plan.graphs.sizes and plan.graphs.sizes[-1] < largest.num_tokens:
        largest_graph_bytes = _forward_bytes(runner, largest, plan.graphs.sizes[-1])
    runner.dummy_run(largest)
    for builder in builders:
        builder.dummy_run(largest)
    activation_bytes = budget.measure("activations")

    if plan.graphs.sizes:
        # Activations grow with a step's tokens. The head's memory does not, if it was profiled.
        fraction = plan.graphs.sizes[-1] / plan.limits.max_num_batched_tokens
        if largest.sampler_level is not None:
            fraction = 1
        resources.graphs.pool_bytes = max(int(activation_bytes * fraction), largest_graph_bytes)
        keys = plan.graphs.all_keys(runner.head.levels, separate_sampler=True)
        num_forwards = sum(2 if key.split else 1 for key in keys if key.num_tokens)
        # The base model counts once and each other variant twice: LoRA doubles the kernels.
        num_forwards *= 2 * len(runner.variants) - 1
        driver_bytes = num_forwards * resources.cache.num_layers * _GRAPH_BYTES_PER_LAYER
        budget.usage["graphs (reserved)"] = resources.graphs.pool_bytes + driver_bytes
    states = resources.cache.states
    num_tensors = len(resources.cache.tensors) + (len(states.tensors) if states else 0)
    budget.usage["slack"] = _SLACK_BYTES + num_tensors * _ALLOCATOR_ROUNDING_BYTES


def _forward_bytes(runner: ModelRunner, largest: StepKey, num_tokens: int) -> int:
    """What a smaller forward takes. Some of attention's buffers do not shrink with the step."""
    num_rows = min(largest.num_rows, num_tokens)
    before = torch.cuda.memory_reserved(runner.device)
    runner.dummy_run(largest._replace(num_tokens=num_tokens, num_rows=num_rows, sampler_level=None))
    size = torch.cuda.memory_reserved(runner.device) - before
    torch.cuda.empty_cache()
    return size
