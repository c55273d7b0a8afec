"""Refusing a model whose weights do not fit, before any is read, with the GPUs that it needs."""

from stepgraph.config import EngineConfig
from stepgraph.models.loading.sizes import least_weight_bytes, read_stored_bits, weight_bytes
from stepgraph.models.registry import build_model
from stepgraph.runtime.builder import BuildContext
from stepgraph.runtime.runner.memory_budget import MemoryBudget, gib
from stepgraph.runtime.weights.loading import stored_tensors
from stepgraph.runtime.weights.rank_sizes import RankSizes, splits_that_fit

_MAX_RESERVE_BYTES = 4 * 2**30
"""Advice leaves a tenth of each GPU's budget, or this, to the KV cache and the activations."""


def require_fit_by_config(context: BuildContext, budget: MemoryBudget) -> None:
    """Before the model is sharded, and before its weights are downloaded."""
    with context.topology.raise_on_all_ranks():
        if weight_bytes(context.model, context.plan.dtype) <= budget.remaining:
            return
        sizes = RankSizes(context.plan, context.model)
        stages = context.topology.pipeline_group
        size = sizes.of_rank(context.config, stages.index if stages else 0)
        if size is not None and size > budget.remaining:  # if None, sharding will say why
            raise _refusal(context, budget, sizes, size)


def require_fit_by_checkpoint(context: BuildContext, budget: MemoryBudget) -> None:
    """Again, with the drafter, and with the layers that the files' headers show unquantized."""
    plan = context.plan
    with context.topology.raise_on_all_ranks():
        draft_bytes = _draft_bytes(context)
        if weight_bytes(context.model, plan.dtype) + draft_bytes <= budget.remaining:
            return
        whole = context.model
        if context.config.world_size > 1:
            whole = build_model(plan.model_class, plan.model_config)
        stored_bits = {}
        if plan.quantization and context.config.load_format != "dummy":
            tensors = stored_tensors(context.checkpoint, context.config.load_format)
            stored_bits = read_stored_bits(whole, tensors)
        sizes = RankSizes(plan, whole, stored_bits, draft_bytes)
        size = sizes.of_model(context.model)
        if size > budget.remaining:
            raise _refusal(context, budget, sizes, size)


def reserve_step_buffers(context: BuildContext, budget: MemoryBudget) -> None:
    """Charge `Wiring.step_buffer_bytes`, or refuse them if they leave the weights no room."""
    buffers = context.wiring.step_buffer_bytes
    plan = context.plan
    weights = least_weight_bytes(context.model, plan.dtype, plan.quantization, {})
    with context.topology.raise_on_all_ranks():  # also in a pipeline stage that has no buffers
        if buffers and weights + sum(buffers.values()) > budget.remaining:
            sizes = " and ".join(f"{name} take {gib(size)}" for name, size in buffers.items())
            raise ValueError(
                f"{sizes} beside {gib(weights)} of weights, and the budget on {budget.device} is "
                f"{gib(budget.total)}; lower max_num_batched_tokens"
            )
    budget.usage.update(buffers)


def _draft_bytes(context: BuildContext) -> int:
    draft = context.wiring.draft
    if draft is None:
        return 0
    plan = draft.plan
    size = least_weight_bytes(draft.model, plan.dtype, plan.quantization, {})
    if draft.method != "draft_model":  # a head may borrow these from the target
        borrowed = {draft.model.get_parameter(f"{x}.weight") for x in ("embed_tokens", "lm_head")}
        size -= sum(weight.numel() for weight in borrowed) * plan.dtype.itemsize
    return size


def _refusal(
    context: BuildContext, budget: MemoryBudget, sizes: RankSizes, size: int
) -> ValueError:
    config = context.config
    whose = "the model's and the drafter's" if sizes.draft_bytes else "the model's"
    is_split = config.ranks_per_replica > 1 or config.replicas_share_experts
    problem = (
        f"{whose} weights take {gib(size)}{' on this rank' if is_split else ''}, and the budget "
        f"on {budget.device} is {gib(budget.total)}"
    )
    options = ['dtype="bfloat16"'] if context.plan.dtype.itemsize > 2 else []
    options.append("a smaller model")
    if size <= budget.device_bytes:
        options.append("more free memory, or a higher gpu_memory_utilization")
    else:
        options.append("or a device with more memory")
    otherwise = f"use {', '.join(options)}"

    room = budget.remaining - min(budget.remaining // 10, _MAX_RESERVE_BYTES)
    splits = splits_that_fit(config, sizes, room)
    # Ranks on the CPU would all share the memory that is too small.
    gpus = "GPUs of that size" if budget.device.type == "cpu" else "such GPUs"
    if not splits:
        return ValueError(f"{problem}. No split over {gpus} holds it; {otherwise}")
    needs = ", or ".join(f"{x.world_size} {gpus} with {_arguments(x, config)}" for x in splits)
    return ValueError(f"{problem}. It needs {needs}; otherwise {otherwise}")


def _arguments(split: EngineConfig, given: EngineConfig) -> str:
    names = ("tensor_parallel_size", "pipeline_parallel_size")
    changed = [name for name in names if max(getattr(split, name), getattr(given, name)) > 1]
    return " and ".join(f"{name}={getattr(split, name)}" for name in changed)
