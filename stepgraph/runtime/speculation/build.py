"""Wiring speculative decoding: the drafter, its model, and the draft length policy."""

import logging
from collections.abc import Iterator

from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.recurrent.state_spec import MAX_QUERY_LEN
from stepgraph.kernels.step.ngram_lookup_reference import NgramParams
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.families.eagle import DraftHead, Eagle3
from stepgraph.models.layers.attention import Attention
from stepgraph.models.loading.sizes import weight_bytes
from stepgraph.models.registry import recurrent_layers
from stepgraph.models.sharding.tensor_parallel import shard_vocabulary
from stepgraph.runtime.builder import BuildContext, DeviceResources, ExplainSections, FeatureBuilder
from stepgraph.runtime.distributed.sharding import naming_model_in_errors, shard_model
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.speculation.costs import draft_costs
from stepgraph.runtime.speculation.custom import CustomDrafter, make_proposer
from stepgraph.runtime.speculation.draft_head import HeadDrafter
from stepgraph.runtime.speculation.draft_loading import Draft, find_draft
from stepgraph.runtime.speculation.draft_model import ModelDrafter
from stepgraph.runtime.speculation.drafter import DeviceDrafter, Drafter, DrafterContext
from stepgraph.runtime.speculation.lm_head import quantize_shared_lm_head
from stepgraph.runtime.speculation.ngram import NGramDrafter, SuffixDrafter
from stepgraph.runtime.speculation.parallel import ParallelHeadDrafter, ParallelModelDrafter
from stepgraph.runtime.weights.updates import updatable_weights

logger = logging.getLogger("stepgraph")


class SpeculationBuilder(FeatureBuilder):
    """Owns the draft model from its config to its compiled program."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.speculative_config is not None

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        assert context.config.speculative_config
        self._config = context.config.speculative_config
        _check_verify_query_len(context.plan, context.causal_lm)
        self.draft = find_draft(context.config, context.checkpoint, context.plan, context.causal_lm)
        self._proposer = None
        if self._config.method == "custom_class":
            self._proposer = make_proposer(self._config.model)
        if self.draft is None:
            return

        _check_parallel_query_len(context.plan, self.draft.model)
        self._shard(self.draft)
        wiring = context.wiring
        wiring.draft = self.draft
        wiring.single_group_reason = "the drafter's layers share the target's blocks"
        if isinstance(self.draft.model, DraftHead):
            wiring.saves_hidden_states = True
            wiring.hash_lookahead = 1  # a head's entry at a position depends on the next token

    def load_weights(self, budget: MemoryBudget) -> None:
        context = self.context
        if self.draft:
            self.draft.load(context.causal_lm)
            quantize_shared_lm_head(self.draft.model, context.causal_lm, context.plan)
            size = weight_bytes(self.draft.model, context.plan.dtype)
            budget.measure("the drafter's weights", size)
            context.wiring.offloaded_tensors += updatable_weights(self.draft.model)
        # Again, because a model on transformers' code has its attention layers only now.
        _check_verify_query_len(context.plan, context.causal_lm)
        if self.draft:
            _check_parallel_query_len(context.plan, self.draft.model)
        self._policy = self._make_policy()
        context.wiring.draft_policy = self._policy

    def compile(self, resources: DeviceResources) -> None:
        if self.draft is None:
            return
        model = self.draft.model
        hidden = None
        if isinstance(model, DraftHead):
            hidden = model.combine_hidden_states(resources.buffers.hidden[:1])
        self._compiled = resources.compiler.compile(model, "drafter", hidden)

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        sampling_state = self.context.wiring.sampling_state
        assert sampling_state, "only an engine that generates has drafts"
        context = DrafterContext(
            platform=self.context.plan.platform,
            limits=self.context.plan.limits,
            packet=resources.packet,
            state=resources.tables.state,
            settings=sampling_state,
            buffers=resources.buffers,
            graphs=resources.graphs,
            draft_policy=self._policy,
        )
        self._drafter = self._make_drafter(context)
        if isinstance(self._drafter, DeviceDrafter) and self._drafter.joins_step:
            self.context.wiring.drafting = self._drafter
        return [self._drafter]

    def dummy_run(self, largest: StepKey) -> None:
        self._drafter.dummy_run(largest)

    def explain(self) -> ExplainSections:
        costs = self._policy.costs
        lines = [
            ("method", self.draft.method if self.draft else str(self._config.method)),
            (
                "drafts a step",
                f"{self._config.num_speculative_tokens}, for up to {len(costs)} rows",
            ),
        ]
        if self.draft and self.draft.vocabulary_map:
            lines.append(("vocabulary", self.draft.vocabulary_map.describe()))
        if self.draft and self.draft.model.lm_head.quantized:
            lines.append(("LM head", "an FP8 copy of the target's"))
        if self._config.back_off:
            break_even = f"{costs[0]:.2f} for one row, {costs[-1]:.2f} for {len(costs)}"
            lines.append(("tokens a step to break even", break_even))
        return {"Speculation": lines}

    def _shard(self, draft: Draft) -> None:
        topology = self.context.topology
        if topology.tensor_group is None:
            return
        with naming_model_in_errors(draft.config.model):
            if self._config.draft_tensor_parallel_size == 1:
                # Its embedding and LM head may be the target's, which are sharded.
                shard_vocabulary(draft.model, topology.tensor_group, draft.plan.limits.vocab_size)
            else:
                shard_model(draft.model, draft.plan, topology)

    def _make_policy(self) -> DraftLengthPolicy:
        query_len = self.context.plan.limits.verify_query_len
        max_rows = self.context.plan.limits.max_verify_rows
        if not self._config.back_off:
            return DraftLengthPolicy(query_len, [0.0] * max_rows)
        draft_model = self.draft.model if self.draft else None
        costs = draft_costs(self.context.causal_lm, draft_model, self.context.plan.limits)
        if min(costs) >= query_len:
            logger.warning(
                "drafts would cost more than they could gain, so none will be made; "
                'speculative_config["back_off"]=False forces them'
            )
        return DraftLengthPolicy(query_len, costs)

    def _make_drafter(self, context: DrafterContext) -> Drafter:
        if self._proposer:
            return CustomDrafter(context, self._proposer, self.context.failures)
        if self.draft:
            return self._make_learned_drafter(context, self.draft)
        if self._config.method == "suffix":
            return SuffixDrafter(context, NgramParams(*self._config.lookup_range, cautious=True))
        return NGramDrafter(context, NgramParams(*self._config.lookup_range, cautious=False))

    def _make_learned_drafter(self, context: DrafterContext, draft: Draft) -> Drafter:
        model = draft.model
        compiled = self._compiled
        if isinstance(model, Eagle3) and draft.mask_token is not None:
            return ParallelHeadDrafter(context, model, compiled, draft.mask_token)
        if isinstance(model, DraftHead):
            return HeadDrafter(context, model, compiled)
        vocabulary_map = draft.vocabulary_map and draft.vocabulary_map.to(draft.plan.device)
        if draft.mask_token is not None:
            return ParallelModelDrafter(context, model, compiled, vocabulary_map, draft.mask_token)
        return ModelDrafter(context, model, compiled, vocabulary_map)


def _check_verify_query_len(plan: Plan, target: CausalLM) -> None:
    """Refuse more drafts than a layer's kernels have room for."""
    if recurrent_layers(target) and plan.limits.verify_query_len > MAX_QUERY_LEN:
        raise ValueError(
            f"with recurrent layers, num_speculative_tokens can be at most {MAX_QUERY_LEN - 1}"
        )
    for group_size, max_query_len in _max_query_lens(plan, target):
        if plan.limits.verify_query_len > max_query_len:
            raise ValueError(
                f"with {group_size} heads to a KV head, "
                f"num_speculative_tokens can be at most {max_query_len - 1}"
            )


def _check_parallel_query_len(plan: Plan, drafter: CausalLM) -> None:
    """A parallel drafter's row has two tokens for each draft."""
    if not plan.limits.parallel_drafting:
        return
    for group_size, max_query_len in _max_query_lens(plan, drafter):
        if plan.limits.longest_query_len > max_query_len:
            raise ValueError(
                f"with parallel_drafting and the drafter's {group_size} heads to a KV head, "
                f"num_speculative_tokens can be at most {max_query_len // 2}; "
                "lower it, or set parallel_drafting=False"
            )


def _max_query_lens(plan: Plan, model: CausalLM) -> Iterator[tuple[int, int]]:
    """For each attention layer, its heads to a KV head, and the most tokens in a decode row."""
    for layer in model.modules():
        if isinstance(layer, Attention):
            max_query_len = plan.attention_backend.max_verify_query_len(
                layer.num_heads, layer.num_kv_heads, layer.head_size, plan.dtype
            )
            yield layer.num_heads // layer.num_kv_heads, max_query_len
