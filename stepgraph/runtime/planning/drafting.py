"""Choosing whether one forward pass gives all drafts, which decides the size of a verify step."""

from typing import Any

from stepgraph.config import EngineConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.runtime.planning.choices import Choices


def choose_parallel_drafting(config: EngineConfig, choices: Choices) -> bool:
    speculation = config.speculative_config
    if speculation is None or speculation.method not in (None, "draft_model", "eagle3"):
        return False
    is_trained_for_it = False
    if speculation.parallel_drafting is None:
        try:
            draft = Checkpoint(speculation.model, speculation.revision, config.hub_access)
            is_trained_for_it = _is_pard_or_p_eagle(draft.config())
        except ValueError as error:
            raise ValueError(f"{speculation.model!r} cannot draft: {error}") from error
    reason = f"the drafter is {'PARD or' if is_trained_for_it else 'neither PARD nor'} P-EAGLE"
    return choices.choose(
        "parallel_drafting", speculation.parallel_drafting, is_trained_for_it, reason
    )


def _is_pard_or_p_eagle(fields: dict[str, Any]) -> bool:
    """Other kinds of model have a `mask_token_id` too, so that says nothing."""
    has_mask_token = any(fields.get(name) is not None for name in ("pard_token", "ptd_token_id"))
    return has_mask_token or fields.get("speculators_model_type") == "peagle"
