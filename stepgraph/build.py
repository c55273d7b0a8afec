"""The one place where configuration becomes objects."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from stepgraph.cache import CompileCache
from stepgraph.compile import folders
from stepgraph.compile.compiler import CompiledModel, compile_model
from stepgraph.compile.settings import CompileSettings
from stepgraph.config import EngineConfig
from stepgraph.drafts import Draft, find_draft
from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.graphs.keys import StepKey
from stepgraph.loading import load_model, stored_tensors
from stepgraph.models import weights
from stepgraph.models.cache_groups import assign_groups
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.checkpoint import Checkpoint
from stepgraph.models.config import ModelConfig, overridden
from stepgraph.models.eagle import DraftHead
from stepgraph.models.generation import GenerationDefaults, read_generation_defaults
from stepgraph.models.quantization.schemes import config_with_scheme
from stepgraph.models.registry import build_model, cached_layers
from stepgraph.plan import Plan, make_plan
from stepgraph.runtime.engine import Engine
from stepgraph.runtime.features import Feature
from stepgraph.runtime.intake import Intake
from stepgraph.runtime.kv_cache import KVCache
from stepgraph.runtime.limits import STEPS_IN_FLIGHT
from stepgraph.runtime.memory import MemoryBudget
from stepgraph.runtime.packet import Packet, SequenceTables
from stepgraph.runtime.progress import Progress
from stepgraph.runtime.runner import Runner
from stepgraph.runtime.sampling.bans import Bans
from stepgraph.runtime.sampling.bias import AllowedTokens, LogitBias
from stepgraph.runtime.sampling.custom import CustomStage
from stepgraph.runtime.sampling.grammars import GrammarCompiler
from stepgraph.runtime.sampling.logprobs import SampledLogprobs
from stepgraph.runtime.sampling.penalties import Penalties
from stepgraph.runtime.sampling.prompt_logprobs import PromptLogprobs
from stepgraph.runtime.sampling.sampler import Sampler
from stepgraph.runtime.sampling.settings import DrawSettings
from stepgraph.runtime.sampling.stage import CUSTOM
from stepgraph.runtime.sampling.structured import StructuredOutput
from stepgraph.runtime.sampling.thinking import ThinkingBudget
from stepgraph.runtime.sampling.truncation import Truncation
from stepgraph.runtime.scheduler import Scheduler
from stepgraph.runtime.slot_memory import SlotMemory
from stepgraph.runtime.speculation.drafter import Drafter, Workbench
from stepgraph.runtime.step_buffers import Backend, StepBuffers
from stepgraph.runtime.tokenizer import Tokenizer
from stepgraph.speculation import check_width, make_drafter, make_pacer, make_proposer

logger = logging.getLogger("stepgraph")

_GRAPH_BYTES_A_LAYER = 96 * 2**10
"""What the driver keeps for a layer's kernels in one graph, with room to spare."""
_SLACK_BYTES = 256 * 2**20
"""For kernels that load later, wide logprobs, and the allocator's rounding."""


@dataclass(frozen=True)
class Assembly:
    """A working engine, and what is known about how it came to be."""

    config: EngineConfig
    plan: Plan
    engine: Engine
    intake: Intake
    model: CausalLM
    cache: KVCache
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    compiled: CompiledModel
    draft: Draft | None
    budget: MemoryBudget
    seconds: dict[str, float]
    cleanup: contextlib.ExitStack


def build(config: EngineConfig) -> Assembly:
    clock = _Stopwatch()
    checkpoint = Checkpoint(config.model, config.revision)
    fields = overridden(config_with_scheme(checkpoint, config.quantization), config.hf_overrides)
    plan = make_plan(config, ModelConfig(fields))
    model_config, bits = plan.model_config, plan.quantization.bits if plan.quantization else None
    model = build_model(plan.model_class, model_config)
    speculation = config.speculative_config
    check_width(plan.limits, model)
    draft, proposer = find_draft(config, checkpoint, plan, model), make_proposer(speculation)
    budget = MemoryBudget.open(plan.device, config.gpu_memory_utilization)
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
        if draft:
            draft.load(model)
            budget.count("the drafter's weights", weights.weight_bytes(draft.model, plan.dtype))
            layers += cached_layers(draft.model)
        clock.lap("weights")

        follows = draft is not None and isinstance(draft.model, DraftHead)
        windows = assign_groups(layers, plan.limits.max_model_len, keep_all=draft is not None)
        limits = replace(plan.limits, windows=windows, lookahead=int(follows))
        plan = replace(plan, limits=limits)
        pacer = make_pacer(speculation, limits, model, draft) if speculation else None
        memory = SlotMemory(limits.max_num_seqs)
        tables = SequenceTables(memory, limits)
        sampler, logprobs = _build_sampler(
            config, plan, memory, tables, tokenizer, defaults.eos_ids
        )
        memory.allocate(plan.device)
        cache = KVCache(layers, limits.block_size, plan.cache_dtype, plan.device)
        backend = Backend(plan.platform_name, plan.attention_backend)
        hidden = model.lm_head.weight[0].repeat(1 + len(model.taps))
        buffers = StepBuffers(limits, tables.block_tables, cache, hidden, backend, follows)
        logprobs.watch(buffers)
        scoring = PromptLogprobs(
            platform, model.logits, buffers, tables.state.tokens, config.max_logprobs,
            normalize=config.logprobs_mode.endswith("logprobs"),
        )  # fmt: skip
        packet = Packet(memory, tables, limits, platform)
        packet.apply()  # Triton builds its driver now, where the kernel cache keeps it
        budget.count("request state and sampler")
        clock.lap("buffers")

        usable_cache = compile_cache if trusted else None
        compiled = _compile(model, plan.model_config, plan.compile, buffers, usable_cache, cleanup)
        learned = None
        if draft:
            dump = plan.compile.dump_path and plan.compile.dump_path / "drafter"
            own = draft.plan.model_config, replace(plan.compile, dump_path=dump)
            learned = draft.model, _compile(draft.model, *own, buffers, usable_cache, cleanup)
        clock.lap("compile")

        graphs = GraphDispatcher(plan.graphs, plan.device, plan.graph_breaks)
        runner = Runner(
            compiled.forward, model.logits, sampler, platform, packet, tables.state, buffers, graphs
        )
        drafters = []
        if speculation and pacer:
            bench = Workbench(
                platform, limits, packet, tables.state, sampler.settings, buffers, graphs, pacer
            )
            drafters.append(make_drafter(speculation, bench, proposer, learned))
        num_blocks = _allocate_cache(cache, runner, drafters, budget, config, plan)
        clock.lap("memory profile")

        features: list[Feature] = [sampler, *drafters, *sampler.stages, scoring]
        scheduler = Scheduler(limits, num_blocks, partial(_release, features), pacer)
        progress = Progress(scheduler, tokenizer, defaults.eos_ids, config.seed)
        # Running ahead computes a token or two past a stop, which only pays on a device.
        depth = STEPS_IN_FLIGHT if platform.capturable else 1
        return Assembly(
            config, plan, Engine(scheduler, runner, progress, features, plan.device, depth, scope),
            Intake(limits, num_blocks, tokenizer, features, config.enable_prefix_caching),
            model, cache, tokenizer, defaults, compiled, draft, budget, clock.laps,
            cleanup.pop_all(),
        )  # fmt: skip


def _build_sampler(
    config: EngineConfig,
    plan: Plan,
    memory: SlotMemory,
    tables: SequenceTables,
    tokenizer: Tokenizer | None,
    eos_ids: frozenset[int],
) -> tuple[Sampler, SampledLogprobs]:
    """The stages, in the order in which they run."""
    platform, limits, device = plan.platform, plan.limits, plan.device
    settings = DrawSettings(memory, limits, device)
    bans = Bans(platform, memory, tables, tokenizer, eos_ids)
    on_logits = []
    if tokenizer:
        grammars = GrammarCompiler(tokenizer, limits.vocab_size, eos_ids)
        on_logits.append(
            StructuredOutput(
                platform, memory, tables, limits, device, grammars, bans.waive_min_tokens
            )
        )
    on_scores = [
        AllowedTokens(platform, memory, limits.vocab_size),
        LogitBias(platform, memory, limits.vocab_size),
        Penalties(platform, memory, tables, limits, device),
        bans,
        *(CustomStage(kind, memory, tables, limits, device) for kind in config.logits_processors),
        ThinkingBudget(platform, memory, tables, tokenizer, config.reasoning_config, device),
        Truncation(platform, memory, settings),
    ]
    logprobs = SampledLogprobs(
        platform, memory, tables, settings, limits, config.max_logprobs, config.logprobs_mode
    )
    return Sampler(platform, settings, on_logits, on_scores, [logprobs]), logprobs


def _compile(
    model: CausalLM,
    config: ModelConfig,
    settings: CompileSettings,
    buffers: StepBuffers,
    cache: CompileCache | None,
    cleanup: contextlib.ExitStack,
) -> CompiledModel:
    batch = buffers.batch(1, 1, decode=False)
    if isinstance(model, DraftHead):
        batch = replace(batch, hidden=model.absorb(buffers.hidden[:1]))
    return compile_model(model, config, (buffers.tokens, batch), settings, cache, cleanup)


def _allocate_cache(
    cache: KVCache,
    runner: Runner,
    drafters: list[Drafter],
    budget: MemoryBudget,
    config: EngineConfig,
    plan: Plan,
) -> int:
    """Give the cache what is left after the largest step and all graphs still to be captured."""
    limits, levels = plan.limits, runner.sampler.levels
    if plan.device.type == "cuda":
        torch.cuda.empty_cache()
        budget.count("compiler")
        # The built-in stages take little, and need not be compiled yet. A user's may take a lot.
        level = CUSTOM if CUSTOM in levels else None
        largest = StepKey(limits.max_num_batched_tokens, limits.max_num_seqs, False, level, False)
        runner.rehearse(largest)
        for drafter in drafters:
            drafter.rehearse(largest)
        activations = budget.count("activations")
        if plan.graphs.sizes:
            share = 1 if level else plan.graphs.sizes[-1] / limits.max_num_batched_tokens
            runner.graphs.pool_bytes = int(activations * share)
            forwards = sum(key.tokens > 0 for key in plan.graphs.all_keys(levels, split=True))
            kernels = forwards * cache.num_layers * _GRAPH_BYTES_A_LAYER
            budget.shares["graphs (reserved)"] = runner.graphs.pool_bytes + kernels
        budget.shares["slack"] = _SLACK_BYTES + len(cache.tensors) * 2**21

    num_blocks = budget.cache_blocks(config, limits, cache.block_bytes)
    cache.allocate(num_blocks)
    budget.shares["KV cache"] = num_blocks * cache.block_bytes
    if limits.longest_in(num_blocks) < limits.max_model_len and not config.num_gpu_blocks_override:
        logger.warning(
            "the KV cache holds %d tokens, fewer than max_model_len=%d: requests end there",
            limits.longest_in(num_blocks),
            limits.max_model_len,
        )
    return num_blocks


def _release(features: list[Feature], slot: int) -> None:
    for feature in features:
        feature.release(slot)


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
