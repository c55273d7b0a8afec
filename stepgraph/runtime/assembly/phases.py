"""The phases of `build`, in its order."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from stepgraph.compile import triton_start
from stepgraph.compile.cache import CompileCache
from stepgraph.compile.fork_server import ForkServer
from stepgraph.config import EngineConfig
from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.attention import SharedKVAttention
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.generation_config import GenerationDefaults, read_generation_defaults
from stepgraph.models.loading.sizes import weight_bytes
from stepgraph.models.registry import build_model, cached_layers, recurrent_layers
from stepgraph.runtime.assembly.scopes import DeviceScope
from stepgraph.runtime.assembly.shared_prefixes import make_prefix_planner
from stepgraph.runtime.assembly.template import RankTemplate, step_settings
from stepgraph.runtime.builder import (
    BuildContext,
    DeviceResources,
    FeatureBuilder,
    TaskBuilder,
    Wiring,
)
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.groups import assign_groups
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.cache.state_cache import StateCache
from stepgraph.runtime.distributed.input_queue import ReplicatedInputQueue
from stepgraph.runtime.distributed.topology import Topology, join_ranks
from stepgraph.runtime.engine.core import EngineCore
from stepgraph.runtime.engine.failures import RequestFailures
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.input_queue import InputQueue
from stepgraph.runtime.engine.output_processor import OutputProcessor
from stepgraph.runtime.planning.plan import Plan, make_plan
from stepgraph.runtime.planning.task import choose_task
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.runner.model_compiler import ModelCompiler
from stepgraph.runtime.runner.packet import Packet, SequenceTables
from stepgraph.runtime.runner.runner import Head, ModelRunner
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.state_buffers import StateBuffers
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.variants import ModelVariant
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.runtime.weights.background import BackgroundLoad
from stepgraph.runtime.weights.fit import (
    require_fit_by_checkpoint,
    require_fit_by_config,
    reserve_step_buffers,
)
from stepgraph.runtime.weights.loading import (
    check_quantized,
    load_model,
    read_model_config,
    stored_tensors,
)
from stepgraph.runtime.weights.updates import WeightUpdater


def plan_engine(
    config: EngineConfig,
    cleanup: contextlib.ExitStack,
    topology: Topology | None,
    template: RankTemplate | None,
) -> tuple[BuildContext, ModelConfig]:
    """Also returns the model's config as the checkpoint states it, without a family's defaults."""
    topology = topology or join_ranks(config)
    checkpoint = Checkpoint(config.model, config.revision, config.hub_access)
    stated_config = read_model_config(checkpoint, config)
    plan = make_plan(config, stated_config, pooling=choose_task(checkpoint, config, stated_config))
    if template:
        template.require_same_plan(plan)
    else:
        topology.require_same_settings(
            config.seed,
            **step_settings(plan),
            dbo_thresholds=plan.graphs.split_thresholds,
            all2all_backend=config.all2all_backend,
            eplb_config=config.eplb_config,
        )
    context = BuildContext(
        config=config,
        plan=plan,
        checkpoint=checkpoint,
        topology=topology,
        model=build_model(plan.model_class, plan.model_config),
        wiring=Wiring(),
        failures=RequestFailures(topology.replica_group),
        cleanup=cleanup,
        is_joining=template is not None,
    )
    return context, stated_config


def open_budget(context: BuildContext) -> MemoryBudget:
    """Call it before the features' builders, since a drafter's downloads weights."""
    plan = context.plan
    utilization = context.config.gpu_memory_utilization
    budget = MemoryBudget.open(plan.device, utilization, context.topology.free_bytes)
    require_fit_by_config(context, budget)
    return budget


def load_tokenizer(
    context: BuildContext, cache: CompileCache | None
) -> tuple[Tokenizer | None, GenerationDefaults]:
    config = context.config
    tokenizer = None
    if not config.skip_tokenizer_init:
        tokenizer = Tokenizer.load(config, cache, context.plan.architecture)
    defaults = read_generation_defaults(
        context.checkpoint,
        context.plan.model_config,
        config.generation_config,
        tokenizer.wrapped.eos_token_id if tokenizer else None,
        config.override_generation_config or {},
    )
    return tokenizer, defaults


@contextlib.contextmanager
def loading_weights(
    context: BuildContext,
    builders: list[FeatureBuilder],
    budget: MemoryBudget,
    scope: DeviceScope,
    template: RankTemplate | None,
) -> Iterator[None]:
    """The weights have their shapes inside the block, and their values at the latest after it."""
    model = context.model
    plan = context.plan
    require_fit_by_checkpoint(context, budget)
    reserve_step_buffers(context, budget)
    tensors = stored_tensors(context.checkpoint, context.config.load_format, plan.pooling)
    with contextlib.ExitStack() as stack:
        load = None
        if template:
            template.weights.allocate(model, plan)
        elif plan.compiles_while_loading:
            load = stack.enter_context(BackgroundLoad(model, tensors, plan, scope))
            load.give_head_start()
        else:
            load_model(model, tensors, context.config, plan, {})
            check_quantized(model, context.config, plan)
        budget.measure("weights", weight_bytes(model, plan.dtype))
        for builder in builders:
            builder.load_weights(budget)
        yield
        if load:
            load.finish()


def start_triton(plan: Plan, scope: DeviceScope) -> Callable[[], None]:
    """Returns a function that waits for it."""
    launches_kernels = plan.device.type == "cuda" and plan.platform_name.startswith("triton")
    return triton_start.start(scope) if launches_kernels else lambda: None


def allocate_resources(
    context: BuildContext,
    builders: list[FeatureBuilder],
    task: TaskBuilder,
    tokenizer: Tokenizer | None,
    defaults: GenerationDefaults,
    weights: WeightUpdater,
    budget: MemoryBudget,
    compile_cache: CompileCache | None,
) -> DeviceResources:
    plan = context.plan
    cache = _make_kv_cache(context)

    memory = SlotMemory(plan.limits.max_num_seqs)
    tables = SequenceTables(memory, cache.config)
    task.declare_state(memory, tables, tokenizer, defaults)
    for builder in builders:
        builder.declare_tables(memory)
    memory.allocate(plan.device)

    states = None
    if cache.states and tables.slot_entries is not None:
        states = StateBuffers(plan.limits, cache.states, tables.slot_entries)
    buffers = StepBuffers(
        plan.limits,
        tables.block_tables,
        tables.encoder_lens,
        cache,
        hidden=context.model.example_hidden_state(),
        platform_name=plan.platform_name,
        attention=plan.attention_backend,
        saves_hidden_states=context.wiring.saves_hidden_states,
        states=states,
    )
    packet = Packet(memory, tables, plan.limits, plan.platform)
    kernel_server = None
    if plan.precompiles and plan.device.type == "cuda":
        kernel_server = ForkServer("stepgraph.compile.precompile:prepare_server")
        context.cleanup.enter_context(kernel_server)
    return DeviceResources(
        weight_updater=weights,
        budget=budget,
        cache=cache,
        tables=tables,
        packet=packet,
        buffers=buffers,
        graphs=GraphDispatcher(plan.graphs, plan.device, plan.graph_breaks),
        compiler=ModelCompiler(
            plan.compile, buffers, compile_cache, context.cleanup, kernel_server
        ),
    )


def compile_base_model(context: BuildContext, resources: DeviceResources) -> None:
    if context.wiring.needs_base_variant:
        compiled = resources.compiler.compile(context.model)
        context.wiring.variants.append(ModelVariant(context.model, compiled))


def make_runner(context: BuildContext, resources: DeviceResources, head: Head) -> ModelRunner:
    lockstep = context.topology.lockstep_group
    return ModelRunner(
        context.wiring.variants,
        head,
        context.plan.platform,
        resources.packet,
        resources.tables.state,
        resources.buffers,
        resources.graphs,
        max_over_replicas=lockstep.all_reduce_max if lockstep else None,
        skips_repeats=context.plan.precompiles,
        drafting=context.wiring.drafting,
        input_builders=context.wiring.input_builders,
        step_hooks=context.wiring.step_hooks,
        split_forward=context.wiring.split_forward,
    )


def make_core(
    context: BuildContext,
    resources: DeviceResources,
    runner: ModelRunner,
    features: list[Feature],
    num_blocks: int,
    tokenizer: Tokenizer | None,
    defaults: GenerationDefaults,
) -> EngineCore:
    plan = context.plan
    wiring = context.wiring
    scheduler = wiring.scheduler_class(
        resources.cache.config,
        num_blocks,
        slot_hooks=features,
        draft_policy=wiring.draft_policy,
        connector=wiring.kv_connector,
        prefix_planner=make_prefix_planner(context),
        num_states=resources.cache.states.num_entries if resources.cache.states else 0,
        prefill_gate=wiring.prefill_gate,
    )
    replica = context.topology.replica_index
    seed = [context.config.seed, replica] if replica else context.config.seed
    output_processor = OutputProcessor(scheduler, tokenizer, defaults.eos_ids, seed)
    return EngineCore(
        scheduler, runner, output_processor, features, context.failures, plan.steps_in_flight
    )


def make_input_queue(context: BuildContext, is_worker: bool) -> InputQueue:
    """One process decides when a request has arrived: a worker's parent, or else the first rank."""
    ranks = context.topology.replica_group
    if ranks is None or is_worker:
        return InputQueue()
    return ReplicatedInputQueue(ranks, context.config.distributed_timeout_seconds)


def _make_kv_cache(context: BuildContext) -> KVCache:
    """Call it after loading: the transformers bridge creates its attention layers then."""
    plan = context.plan
    wiring = context.wiring
    layers = cached_layers(context.model)
    if not (layers or wiring.has_recurrent_state or context.model.is_encoder):
        raise ValueError(f"{type(context.model).__name__} has no stepgraph Attention layer")
    if wiring.draft:
        layers += cached_layers(wiring.draft.model)
    if context.model.is_encoder:
        config = KVCacheConfig(plan.limits, managers=())
    else:
        config = assign_groups(
            layers, plan.limits, wiring.hash_lookahead, wiring.single_group_reason
        )
    states = None
    if wiring.has_recurrent_state:
        config = replace(config, has_recurrent_state=True)
        states = StateCache(recurrent_layers(context.model), plan.limits, plan.dtype, plan.device)
    num_sharing = sum(isinstance(x, SharedKVAttention) for x in context.model.modules())
    return KVCache(config, len(layers) + num_sharing, plan.cache_dtype, plan.device, states)
