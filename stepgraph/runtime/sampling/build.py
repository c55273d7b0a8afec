"""Putting the sampler's stages together."""

import torch

from stepgraph.config import EngineConfig
from stepgraph.models.loading.generation_config import Suppression
from stepgraph.runtime.plan import Plan
from stepgraph.runtime.pooling.pooler import NoSampler
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.bans import Bans
from stepgraph.runtime.sampling.bias import AllowedTokens, LogitBias
from stepgraph.runtime.sampling.custom import CustomStage
from stepgraph.runtime.sampling.grammars.compiler import GrammarCompiler
from stepgraph.runtime.sampling.grammars.vocabulary import Vocabulary
from stepgraph.runtime.sampling.logprobs import SampledLogprobs
from stepgraph.runtime.sampling.penalties import Penalties
from stepgraph.runtime.sampling.sampler import Sampler
from stepgraph.runtime.sampling.settings import SamplingState
from stepgraph.runtime.sampling.stage import BUILT_IN, PLAIN
from stepgraph.runtime.sampling.structured import StructuredOutput
from stepgraph.runtime.sampling.suppression import SuppressTokens
from stepgraph.runtime.sampling.thinking import ThinkingBudget
from stepgraph.runtime.sampling.thinking_markers import find_markers
from stepgraph.runtime.sampling.top_k_top_p import Truncation
from stepgraph.runtime.text.tokenizer import Tokenizer


def build_sampler(
    config: EngineConfig,
    plan: Plan,
    memory: SlotMemory,
    tables: SequenceTables,
    tokenizer: Tokenizer | None,
    eos_ids: frozenset[int],
    suppression: Suppression | None = None,
) -> tuple[Sampler, SampledLogprobs | None, list[torch.Tensor]]:
    """Returns the sampler, its logprobs stage, and the stages' large scratch tensors."""
    platform = plan.platform
    limits = plan.limits
    device = plan.device
    if not limits.generates:
        return NoSampler(), None, []
    settings = SamplingState(memory, limits, device)
    bans = Bans(platform, memory, tables, tokenizer, eos_ids)
    penalties = Penalties(platform, memory, tables, limits, device)
    markers = find_markers(tokenizer, config.reasoning_config, eos_ids)
    raw_stages = []
    if tokenizer:
        grammars = GrammarCompiler(Vocabulary(tokenizer, limits.vocab_size, eos_ids))
        raw_stages.append(
            StructuredOutput(
                platform, memory, tables, limits, device, grammars, markers, bans.waive_min_tokens
            )
        )
    float32_stages = [
        AllowedTokens(platform, memory, limits.vocab_size),
        LogitBias(platform, memory, limits.vocab_size),
        penalties,
        bans,
        *(CustomStage(kind, memory, tables, limits, device) for kind in config.logits_processors),
        ThinkingBudget(platform, tables, limits, markers, device),
        Truncation(platform, memory, settings),
    ]
    if suppression:
        float32_stages.insert(
            0, SuppressTokens(platform, memory, suppression, limits.vocab_size, device)
        )
    logprobs = SampledLogprobs(
        platform, memory, tables, settings, limits, config.max_logprobs, config.logprobs_mode
    )
    # For batch invariance, a row must run through the same kernels whatever else is in its step.
    min_level = BUILT_IN if config.batch_invariant else PLAIN
    sampler = Sampler(platform, settings, raw_stages, float32_stages, [logprobs], min_level)
    return sampler, logprobs, [settings.processed_logits, penalties.counts]
