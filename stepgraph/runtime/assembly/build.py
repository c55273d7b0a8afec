"""The one place where configuration becomes objects."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from stepgraph.compile import folders
from stepgraph.compile.cache import CompileCache
from stepgraph.compile.compiler import CompiledModel
from stepgraph.config import EngineConfig
from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.families.eagle import DraftHead
from stepgraph.models.layers.attention import LatentAttention
from stepgraph.models.layers.long_rope import find_long_rope
from stepgraph.models.layers.moe import Experts
from stepgraph.models.loading import weights
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.generation_config import GenerationDefaults, read_generation_defaults
from stepgraph.models.registry import build_model, cached_layers
from stepgraph.runtime.assembly.controls import Controls
from stepgraph.runtime.assembly.memory_profile import count_cache_blocks
from stepgraph.runtime.assembly.programs import compile_programs
from stepgraph.runtime.cache.groups import assign_groups, encoder_length
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.distributed.pipeline import PipelineStage
from stepgraph.runtime.distributed.sharding import keep_own_part
from stepgraph.runtime.distributed.topology import Topology, join_ranks
from stepgraph.runtime.engine.core import EngineCore
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.input_processor import InputProcessor
from stepgraph.runtime.engine.output_processor import OutputProcessor
from stepgraph.runtime.kv_connectors.build import make_kv_transfer
from stepgraph.runtime.limits import STEPS_IN_FLIGHT
from stepgraph.runtime.long_rope.factors import LongRopeFlags, LongRopeScheduler
from stepgraph.runtime.multimodal.build import input_embedding_features, make_modality
from stepgraph.runtime.multimodal.modality import Modality
from stepgraph.runtime.plan import Plan, make_plan
from stepgraph.runtime.pooling.input_processor import PoolingInputProcessor
from stepgraph.runtime.pooling.pooler import Pooler
from stepgraph.runtime.pooling.task import choose_task
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.runner.packet import Packet, SequenceTables
from stepgraph.runtime.runner.runner import BatchDescriptor, ModelRunner
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import Backend, StepBuffers
from stepgraph.runtime.sampling.build import build_sampler
from stepgraph.runtime.sampling.prompt_logprobs import PromptLogprobs
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.speculation.build import (
    check_width,
    make_draft_policy,
    make_drafter,
    make_proposer,
)
from stepgraph.runtime.speculation.draft_loading import Draft, find_draft
from stepgraph.runtime.speculation.drafter import DrafterContext
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.runtime.weights.loading import load_model, read_model_config, stored_tensors
from stepgraph.runtime.weights.sleep import KV_CACHE, SleepMode
from stepgraph.runtime.weights.updates import WeightUpdater, weights_of


@dataclass(frozen=True)
class Assembly:
    """A working engine, and what is known about how it came to be."""

    config: EngineConfig
    plan: Plan
    engine: EngineCore
    intake: InputProcessor
    controls: Controls
    topology: Topology
    model: CausalLM
    cache: KVCache
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    compiled: CompiledModel
    draft: Draft | None
    modality: Modality | None
    budget: MemoryBudget
    seconds: dict[str, float]
    cleanup: contextlib.ExitStack


def build(config: EngineConfig) -> Assembly:
    clock = _Stopwatch()
    topology = join_ranks(config)
    checkpoint = Checkpoint(config.model, config.revision)
    stated = read_model_config(checkpoint, config)
    pooling = choose_task(checkpoint, config, stated)
    plan = make_plan(config, stated, pooling=pooling)
    topology.require_alike(
        config.seed,
        limits=plan.limits,
        dtype=plan.dtype,
        graphs=(plan.graphs.mode, plan.graphs.sizes),
    )
    model_config, bits = plan.model_config, plan.quantization.bits if plan.quantization else None
    model = build_model(plan.model_class, model_config)
    if pooling:
        model.leave_head_out()
    speculation, transfer = config.speculative_config, config.kv_transfer_config
    check_width(plan.limits, model, plan.dtype)
    if config.batch_invariant:
        _make_invariant(model, plan)
    draft, proposer = find_draft(config, checkpoint, plan, model), make_proposer(speculation)
    pipeline_buffers = keep_own_part(model, draft, config, plan, topology)
    budget = MemoryBudget.open(plan.device, config.gpu_memory_utilization, topology.free_bytes)
    budget.require_room_for_weights(weights.weight_bytes(model, plan.dtype, bits), plan.dtype)
    clock.lap("config and device")

    tokenizer = None if config.skip_tokenizer_init else Tokenizer.load(config)
    tokenizer_eos = tokenizer.wrapped.eos_token_id if tokenizer else None
    defaults = read_generation_defaults(
        checkpoint, model_config, config.generation_config, tokenizer_eos
    )
    clock.lap("tokenizer")

    compile_cache = CompileCache(config.compilation_config.cache_dir)
    trusted = compile_cache.open()
    # Steps may still be running when a call returns, so all calls must share one stream.
    stream = torch.cuda.current_stream(plan.device) if plan.device.type == "cuda" else None
    scope = partial(_device_scope, plan.device, stream, compile_cache.kernels if trusted else None)
    with contextlib.ExitStack() as cleanup, _memory_errors(), scope():
        load_model(model, stored_tensors(checkpoint, config.load_format), config, plan, {})
        budget.count("weights", weights.weight_bytes(model, plan.dtype))
        layers, platform = cached_layers(model), plan.platform
        drafting = draft.model if draft else None
        if draft:
            draft.load(model)
            budget.count("the drafter's weights", weights.weight_bytes(draft.model, plan.dtype))
            layers += cached_layers(draft.model)
        clock.lap("weights")

        follows = isinstance(drafting, DraftHead)
        windows = assign_groups(
            layers, plan.limits.max_model_len, keep_all=bool(draft or transfer or pipeline_buffers)
        )
        limits = replace(
            plan.limits,
            windows=windows,
            lookahead=int(follows),
            stages=config.pipeline_parallel_size,
            num_encoder_tokens=encoder_length(layers),
        )
        plan = replace(plan, limits=limits)
        draft_policy = make_draft_policy(speculation, limits, model, draft) if speculation else None
        memory = SlotMemory(limits.max_num_seqs)
        tables = SequenceTables(memory, limits)
        sampler, logprobs, scratch = build_sampler(
            config, plan, memory, tables, tokenizer, defaults.eos_ids, defaults.suppression
        )
        memory.allocate(plan.device)
        cache = KVCache(layers, limits.block_size, plan.cache_dtype, plan.device)
        backend = Backend(plan.platform_name, plan.attention_backend)
        hidden = model.lm_head.weight[0].repeat(1 + len(model.taps))
        buffers = StepBuffers(limits, tables.block_tables, cache, hidden, backend, follows)
        if logprobs:
            logprobs.watch(buffers)
        packet = Packet(memory, tables, limits, platform)
        packet.apply()  # Triton builds its driver now, where the kernel cache keeps it
        live = WeightUpdater(model, stated, config, plan)
        traffic = make_kv_transfer(config, plan, live, draft, buffers, cache)
        input_embeddings = input_embedding_features(model, config, plan)
        make_scheduler, rope_flags = _scheduling_for(model, plan)
        budget.count("request state and sampler")
        clock.lap("buffers")

        usable_cache = compile_cache if trusted else None
        programs = compile_programs(model, draft, config, plan, buffers, usable_cache, cleanup)
        adapters, variants = programs.adapters, programs.variants
        slots = adapters.tensors() if adapters else []
        budget.book("adapters' slots", sum(tensor.nbytes for tensor in slots))
        sleeper = SleepMode(plan.device, cleanup) if config.enable_sleep_mode else None
        if sleeper:
            kept = [*slots, *(weights_of(drafting) if drafting else ())]
            with budget.unchanged():
                sleeper.adopt(weights_of(model), kept, [*scratch, buffers.logits])
        clock.lap("compile")

        graphs = GraphDispatcher(plan.graphs, plan.device, plan.graph_breaks)
        runner = ModelRunner(
            variants,
            sampler,
            platform,
            packet,
            tables.state,
            buffers,
            graphs,
            partial(_agree, topology),
        )
        drafters = []
        if speculation and draft_policy:
            context = DrafterContext(
                platform,
                limits,
                packet,
                tables.state,
                sampler.settings,
                buffers,
                graphs,
                draft_policy,
            )
            drafters.append(make_drafter(speculation, context, proposer, programs.learned))
        modality = make_modality(model, checkpoint, config, plan, programs, buffers, budget)
        num_blocks = count_cache_blocks(cache, runner, drafters, budget, config, plan, topology)
        cache.allocate(num_blocks, sleeper.regions[KV_CACHE].empty if sleeper else None)
        clock.lap("memory profile")

        scoring = stage = None
        if limits.generates:
            scoring = PromptLogprobs(
                platform, variants, buffers, tables.state.tokens, config.max_logprobs,
                normalize=config.logprobs_mode.endswith("logprobs"),
                finish=lambda sequence: progress.finish(sequence, "length"),
            )  # fmt: skip
        if topology.stages and pipeline_buffers:
            stage = PipelineStage(
                topology.stages, pipeline_buffers, tables, lambda: runner.arriving
            )
        optional = (
            stage,
            modality,
            *input_embeddings,
            rope_flags,
            adapters,
            sleeper,
            live,
            traffic,
        )
        features = [sampler, *drafters, *sampler.stages, *filter(None, (scoring, *optional))]
        hooks = partial(_release, features), draft_policy, partial(_reserve, features), traffic
        scheduler = make_scheduler(limits, num_blocks, *hooks)
        seed = [config.seed, topology.replica] if topology.replica else config.seed
        progress = OutputProcessor(scheduler, tokenizer, defaults.eos_ids, seed)
        make_intake: Callable[..., InputProcessor] = InputProcessor
        if pooling:
            features.append(Pooler(pooling.modes, buffers, progress.finish))
            make_intake = partial(PoolingInputProcessor, pooling, len(pooling.modes) * len(hidden))
        intake = make_intake(limits, num_blocks, tokenizer, features, config, modality)
        # Running ahead computes a token or two past a stop, which only pays on a device.
        depth = STEPS_IN_FLIGHT if platform.capturable else 1
        depth = limits.stages if stage else depth
        lockstep = topology.lockstep is not None
        engine = EngineCore(
            scheduler, runner, progress, features, plan.device, depth, scope, lockstep
        )
        return Assembly(
            config, plan, engine, intake, Controls(engine, live, sleeper, topology), topology,
            model, cache, tokenizer, defaults, programs.compiled, draft, modality, budget,
            clock.laps, cleanup.pop_all(),
        )  # fmt: skip


def _make_invariant(model: CausalLM, plan: Plan) -> None:
    if any(isinstance(module, Experts | LatentAttention) for module in model.modules()):
        raise ValueError("batch_invariant is for dense models, without experts or latent attention")
    model.head_platform = plan.platform_name


def _scheduling_for(
    model: CausalLM, plan: Plan
) -> tuple[Callable[..., Scheduler], LongRopeFlags | None]:
    """What builds the scheduler, and the feature that goes with it. It adds to the model."""
    switch = find_long_rope(model)
    if switch is None:
        return Scheduler, None
    flags = switch.allocate(plan.limits.max_num_batched_tokens, plan.device)
    make_scheduler = partial(LongRopeScheduler, switch.short_context)
    return make_scheduler, LongRopeFlags(flags, plan.limits.max_num_seqs)


def _agree(topology: Topology, demand: BatchDescriptor) -> BatchDescriptor:
    return BatchDescriptor(*topology.lockstep.largest(demand)) if topology.lockstep else demand


def _reserve(features: list[Feature], sequence: Sequence, slot: int) -> bool:
    return all(feature.reserve(sequence, slot) for feature in features)


def _release(features: list[Feature], slot: int) -> bool:
    recalls = [feature.release(slot) for feature in features]
    return any(recalls)


@contextlib.contextmanager
def _device_scope(
    device: torch.device, stream: torch.cuda.Stream | None, kernel_cache: Path | None
) -> Iterator[None]:
    """Shields the engine's work from the caller's settings, and restores them afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(stream))
            stack.enter_context(folders.kernel_folder(kernel_cache or folders.scratch_folder()))
        yield


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the engine does not fit in the device's memory; lower max_num_seqs, "
            "max_num_batched_tokens, max_model_len or the size you set for the KV cache"
        ) from error


class _Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        now = time.perf_counter()
        self.laps[name], self._last = now - self._last, now
