"""Compiling an engine's models: the target, its twin with adapters, an encoder and the drafter."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch.distributed as dist
from torch import Tensor, nn

from stepgraph.compile.cache import CompileCache
from stepgraph.compile.compiler import CompiledModel, compile_model
from stepgraph.config import EngineConfig
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.eagle import DraftHead
from stepgraph.models.families.whisper.model import Encoder, Whisper
from stepgraph.runtime.lora.files import AdapterReader
from stepgraph.runtime.lora.layers import Slots, with_adapters
from stepgraph.runtime.lora.slots import AdapterSlots
from stepgraph.runtime.multimodal.audio import CLIPS_AT_ONCE
from stepgraph.runtime.plan import Plan
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.variants import ModelVariant
from stepgraph.runtime.speculation.draft_loading import Draft

_USUAL_LORAS, _USUAL_RANK = 1, 16


@dataclass(frozen=True)
class Programs:
    variants: list[ModelVariant]
    compiled: CompiledModel
    """The first variant's."""
    adapters: AdapterSlots | None
    learned: tuple[CausalLM, CompiledModel] | None
    encoder: CompiledModel | None


def compile_programs(
    model: CausalLM, draft: Draft | None, config: EngineConfig, plan: Plan, buffers: StepBuffers,
    cache: CompileCache | None, cleanup: contextlib.ExitStack,
) -> Programs:  # fmt: skip
    def compiled(model: nn.Module, fields: ModelConfig, dump_folder: str) -> CompiledModel:
        batch = buffers.batch(1, 1, decode=False)
        if isinstance(model, DraftHead):
            batch = replace(batch, hidden=model.absorb(buffers.hidden[:1]))
        dump = plan.compile.dump_path and plan.compile.dump_path / _rank_folder() / dump_folder
        settings = replace(plan.compile, dump_path=dump)
        if isinstance(model, Encoder):
            batch = replace(batch, hidden=buffers.hidden[:1])
            settings = replace(settings, max_tokens=CLIPS_AT_ONCE * model.frames, compile_sizes=())
        return compile_model(model, fields, (buffers.tokens, batch), settings, cache, cleanup)

    programs, variants, adapters = [], [], None
    # Two programs round differently, so an invariant engine has only one.
    if not (config.enable_lora and config.batch_invariant):
        programs.append(compiled(model, plan.model_config, ""))
        variants.append(ModelVariant(programs[-1].forward, _head(model)))
    if config.enable_lora:
        slots = Slots(
            config.max_loras or _USUAL_LORAS, config.max_lora_rank or _USUAL_RANK,
            buffers.owners.new_full((plan.limits.max_num_seqs,), -1), buffers.owners,
            buffers.draw_slots, plan.platform_name,
        )  # fmt: skip
        twin, targets = with_adapters(model, slots)
        adapters = AdapterSlots(slots, targets, AdapterReader(model, targets))
        programs.append(compiled(twin, plan.model_config, "adapters"))
        variants.append(ModelVariant(programs[-1].forward, _head(twin), adapters.needed_by))
    learned = None
    if draft:
        learned = draft.model, compiled(draft.model, draft.plan.model_config, "drafter")
    encoder = None
    if isinstance(model, Whisper):
        encoder = compiled(model.encoder, plan.model_config, "encoder")
    return Programs(variants, programs[0], adapters, learned, encoder)


def _rank_folder() -> str:
    """Ranks that dump into one folder would replace each other's files."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return f"rank_{rank}" if rank else ""


def _head(model: CausalLM) -> Callable[[Tensor, Tensor], None]:
    """In a pipeline, only the last stage has one. An engine that embeds has none."""
    return model.logits if model.shard.holds("lm_head") else lambda hidden, logits: None
