"""Putting the sampler's stages together, in the order in which they run."""

from stepgraph.models.loading.generation_config import GenerationDefaults
from stepgraph.runtime.builder import BuildContext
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
from stepgraph.runtime.sampling.stage import BUILT_IN, PLAIN, SamplerStage
from stepgraph.runtime.sampling.state import SamplingState
from stepgraph.runtime.sampling.structured import StructuredOutput
from stepgraph.runtime.sampling.suppression import SuppressTokens
from stepgraph.runtime.sampling.thinking import ThinkingBudget
from stepgraph.runtime.sampling.thinking_markers import find_markers
from stepgraph.runtime.sampling.timestamps import Timestamps
from stepgraph.runtime.sampling.top_k_top_p import Truncation
from stepgraph.runtime.text.tokenizer import Tokenizer


def build_sampler(
    context: BuildContext,
    memory: SlotMemory,
    tables: SequenceTables,
    tokenizer: Tokenizer | None,
    defaults: GenerationDefaults,
) -> tuple[Sampler, SampledLogprobs]:
    config = context.config
    platform = context.plan.platform
    limits = context.plan.limits
    device = context.plan.device
    vocab_size = limits.vocab_size

    state = SamplingState(memory, limits, device)
    bans = Bans(platform, memory, tables, tokenizer, defaults.eos_ids)
    penalties = Penalties(platform, memory, tables, limits, device)
    markers = find_markers(tokenizer, config, defaults.eos_ids)
    context.wiring.sampling_state = state
    context.wiring.scratch_tensors += [state.processed_logits, penalties.counts]

    raw_stages: list[SamplerStage] = []
    if tokenizer:
        grammars = GrammarCompiler(Vocabulary(tokenizer, vocab_size, defaults.eos_ids))
        raw_stages.append(
            StructuredOutput(
                platform, memory, tables, limits, device, grammars, markers, bans.waive_min_tokens
            )
        )

    stages: list[SamplerStage] = []
    if defaults.suppression:
        stages.append(SuppressTokens(platform, memory, defaults.suppression, vocab_size, device))
    stages.append(AllowedTokens(platform, memory, vocab_size))
    stages.append(LogitBias(platform, memory, vocab_size))
    stages.append(penalties)
    stages.append(bans)
    if rules := defaults.timestamp_rules:  # they compare probabilities, so they follow the above
        init_tokens = defaults.suppression.init_tokens if defaults.suppression else None
        stages.append(Timestamps(platform, memory, tables, rules, init_tokens))
    is_one_rank = context.topology.model_group is None
    for processor in config.logits_processors:
        stages.append(
            CustomStage(processor, memory, tables, limits, device, context.failures, is_one_rank)
        )
    stages.append(ThinkingBudget(platform, tables, limits, markers, device))
    stages.append(Truncation(platform, memory, state))

    logprobs = SampledLogprobs(
        platform, memory, tables, state, limits, config.max_logprobs, config.logprobs_mode
    )
    # For batch invariance, a row must run through the same kernels whatever else is in its step.
    min_level = BUILT_IN if config.batch_invariant else PLAIN
    return Sampler(platform, state, raw_stages, stages, [logprobs], min_level), logprobs
