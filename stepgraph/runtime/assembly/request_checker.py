"""Checking requests as an engine would, without its weights, its compiler or its device."""

import contextlib
import functools
from dataclasses import fields, replace
from typing import Any

import torch

from stepgraph.config import CompilationConfig, EngineConfig
from stepgraph.config.parallel import ParallelArguments
from stepgraph.inputs import PromptType
from stepgraph.kernels.attention.cache_spec import SlidingWindowSpec
from stepgraph.lora.request import LoRARequest
from stepgraph.models.layers.attention import CachedLayer
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.registry import build_model
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.assembly.features import make_builders
from stepgraph.runtime.builder import BuildContext, Wiring
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.groups import assign_groups
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.engine.failures import RequestFailures
from stepgraph.runtime.engine.input_processor import InputContext
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.generation.default_params import params_or_default
from stepgraph.runtime.planning.plan import make_plan
from stepgraph.runtime.planning.task import choose_task
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.parsing.chats import check_parsers
from stepgraph.runtime.text.tokenizer import require_tokenizer
from stepgraph.runtime.weights.loading import read_model_config
from stepgraph.sampling_params import SamplingParams


class RequestChecker:
    """Owns an engine's input processor and features, over a model on the meta device.

    It passes what only a loaded engine can refuse: a prompt too long for a KV cache whose size
    depends on the device, and an adapter whose copy of a base weight differs from the model's.
    """

    def __init__(self, config: EngineConfig) -> None:
        check_parsers(config)
        self._config = config
        with contextlib.ExitStack() as cleanup:
            context = _plan_without_device(config, cleanup)
            builders, task = make_builders(context)
            self._tokenizer, defaults = phases.load_tokenizer(context, cache=None)
            cache_config, num_blocks = _cache_layout(context)

            memory = SlotMemory(context.plan.limits.max_num_seqs)  # never allocated
            tables = SequenceTables(memory, cache_config)
            task.declare_state(memory, tables, self._tokenizer, defaults)
            features = [x for builder in builders for x in builder.make_request_checks()]

            self._modality = context.wiring.modality
            self.chat_template = self._modality.chat_template if self._modality else None
            self.image_token = self._modality.image_token if self._modality else None
            self._limits = context.plan.limits
            self._input_processor = task.make_input_processor(
                InputContext(
                    config, cache_config, num_blocks, self._tokenizer, self._modality, features
                )
            )
            self.default_sampling: dict[str, Any] = defaults.sampling
            self._cleanup = cleanup.pop_all()

    def check(
        self,
        prompt: PromptType,
        params: SamplingParams | None,
        lora_request: LoRARequest | None = None,
    ) -> int:
        """The number of prompt tokens, or the `ValueError` that `generate_unordered` yields."""
        given = params_or_default(params, self.default_sampling, self._limits.generates)
        (request,) = self._input_processor.process([RawRequest(prompt, given, lora=lora_request)])
        request.sequences = []  # they point back, so its media would wait for the garbage collector
        return len(request.prompt_token_ids)

    @property
    def max_model_len(self) -> int:
        return self._limits.max_model_len

    @functools.cached_property
    def chat_renderer(self) -> ChatRenderer:
        return ChatRenderer.of_engine(require_tokenizer(self._tokenizer), self, self._config)

    def close(self) -> None:
        self._cleanup.close()


def _plan_without_device(config: EngineConfig, cleanup: contextlib.ExitStack) -> BuildContext:
    checkpoint = Checkpoint(config.model, config.revision, config.hub_access)
    stated_config = read_model_config(checkpoint, config)
    pooling = choose_task(checkpoint, config, stated_config)
    config = _as_one_eager_rank(config)
    plan = make_plan(config, stated_config, pooling=pooling, device=torch.device("cpu"))
    # The sampler's buffers have a row of the vocabulary for each slot.
    plan = replace(plan, limits=replace(plan.limits, max_num_seqs=1))
    return BuildContext(
        config=config,
        plan=plan,
        checkpoint=checkpoint,
        topology=Topology(),
        model=build_model(plan.model_class, plan.model_config).to(plan.dtype),
        wiring=Wiring(),
        failures=RequestFailures(None),
        cleanup=cleanup,
    )


def _as_one_eager_rank(config: EngineConfig) -> EngineConfig:
    """Without the settings that decide how requests run, and not which of them may."""
    one_rank: dict[str, Any] = {field.name: field.default for field in fields(ParallelArguments)}
    return replace(
        config,
        **one_rank,
        platform="torch",
        attention_backend=None,
        enforce_eager=True,
        compilation_config=CompilationConfig(),
        batch_invariant=False,
        speculative_config=None,
        kv_transfer_config=None,
    )


def _cache_layout(context: BuildContext) -> tuple[KVCacheConfig, int]:
    """The cache groups and the number of blocks. Without groups, every prompt has room."""
    limits = context.plan.limits
    num_blocks = context.config.num_gpu_blocks_override
    # A model on transformers' code has no such layers until it is loaded.
    layers = [module for module in context.model.modules() if isinstance(module, CachedLayer)]
    # The blocks that a window takes depend on the size of a step, and so on the device.
    has_window = any(isinstance(layer.cache_spec, SlidingWindowSpec) for layer in layers)
    has_blocks = layers or context.wiring.has_recurrent_state
    if num_blocks and has_blocks and not has_window:
        return assign_groups(layers, limits), num_blocks
    return KVCacheConfig(limits, managers=()), 0
