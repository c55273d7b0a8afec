"""Choosing and building an engine's drafter."""

import importlib
import logging
from typing import Any

import torch

from stepgraph.compile.compiler import CompiledModel
from stepgraph.config import SpeculativeConfig, checks
from stepgraph.kernels.step.ngram_lookup_reference import Lookup
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.families.eagle import DraftHead
from stepgraph.models.layers.attention import Attention
from stepgraph.proposers import Proposer
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.speculation.costs import draft_costs
from stepgraph.runtime.speculation.custom import CustomDrafter
from stepgraph.runtime.speculation.draft_head import HeadDrafter
from stepgraph.runtime.speculation.draft_loading import Draft
from stepgraph.runtime.speculation.draft_model import ModelDrafter
from stepgraph.runtime.speculation.drafter import Drafter, DrafterContext
from stepgraph.runtime.speculation.ngram import NGramDrafter, SuffixDrafter

logger = logging.getLogger("stepgraph")

_MAX_QUERY_ELEMENTS = 2**14
"""Verify attention holds a row's queries for one KV head in one tile, of at most this size."""


def make_proposer(asked: SpeculativeConfig | None) -> Proposer | None:
    if asked is None or asked.method != "custom_class":
        return None
    kind: Any = asked.model
    if isinstance(kind, str):
        module, _, name = kind.rpartition(".")
        try:
            kind = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the proposer {kind!r}: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Proposer)):
        checks.refuse("the model of method 'custom_class'", "a subclass of Proposer", kind)
    return kind()


def check_width(limits: Limits, target: CausalLM, dtype: torch.dtype) -> None:
    """Refuse more drafts than the verify attention kernel has room for."""
    for layer in target.modules():
        if not isinstance(layer, Attention):
            continue
        queries = _MAX_QUERY_ELEMENTS // max(128, layer.head_size)
        if layer.head_size > 256 and dtype is torch.float32:
            # A tile of 32 would not fit in the 99 KiB of shared memory of sm_86, 89 and 120.
            queries = min(queries // 2, 16)
        max_query_len = queries * layer.kv_heads // layer.heads
        if limits.verify_query_len > max(1, max_query_len):
            raise ValueError(
                f"with {layer.heads // layer.kv_heads} heads to a KV head, num_speculative_tokens "
                f"can be at most {max(0, max_query_len - 1)}"
            )


def make_draft_policy(
    asked: SpeculativeConfig, limits: Limits, target: CausalLM, draft: Draft | None
) -> DraftLengthPolicy:
    # transformers' models have their attention only once loaded.
    check_width(limits, target, target.lm_head.weight.dtype)
    if not asked.back_off:
        return DraftLengthPolicy(limits.verify_query_len, [0.0] * limits.max_drafting_rows)
    drafter = draft.model if draft else None
    costs = draft_costs(target, drafter, limits.verify_query_len, limits.max_drafting_rows)
    if min(costs) >= limits.verify_query_len:
        logger.warning(
            "drafts would cost more than they could gain, so none will be made; "
            'speculative_config["back_off"]=False forces them'
        )
    return DraftLengthPolicy(limits.verify_query_len, costs)


def make_drafter(
    asked: SpeculativeConfig,
    context: DrafterContext,
    proposer: Proposer | None,
    learned: tuple[CausalLM, CompiledModel] | None,
) -> Drafter:
    if proposer:
        return CustomDrafter(context, proposer)
    if learned:
        model, compiled = learned
        if isinstance(model, DraftHead):
            return HeadDrafter(context, model, compiled)
        return ModelDrafter(context, model, compiled)
    lookup = Lookup(*asked.lookup_range, cautious=asked.method == "suffix")
    return (SuffixDrafter if asked.method == "suffix" else NGramDrafter)(context, lookup)
