"""What a request asks of a pooling model."""

from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks

__all__ = ["PoolingParams"]

TASKS = ("embed", "classify", "token_embed", "token_classify")
EMBEDDING_TASKS = ("embed", "token_embed")
TOKEN_TASKS = ("token_embed", "token_classify")
TEXT_LIMITS = ("max_tokens_per_query", "max_tokens_per_doc")
_EXTRA_KWARGS = ("chat_template", "chat_template_kwargs", *TEXT_LIMITS)


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """For each field, None follows `pooler_config` and then the checkpoint."""

    dimensions: int | None = None
    """Truncate an embedding to this size before normalizing it, for Matryoshka models."""
    normalize: bool | None = None
    """Whether an embedding gets unit length."""
    use_activation: bool | None = None
    """False gives a classifier's logits. For an embedding it is vLLM's name for `normalize`."""
    task: str | None = None
    """"embed", "classify", "token_embed" or "token_classify"."""
    prompt_name: str | None = None
    """One of the checkpoint's sentence-transformers prompts, which goes before the text."""
    step_tag_id: int | None = None
    """A token task then has rows only for the tokens with this id (STEP pooling)."""
    returned_token_ids: list[int] | None = None
    """The labels that "token_classify" keeps, before its activation."""
    skip_reading_prefix_cache: bool | None = None
    """True computes the whole prompt. A task that needs every token always does."""
    extra_kwargs: dict[str, Any] | None = None
    """For pairs: "chat_template" and "chat_template_kwargs".

    `score` also takes "max_tokens_per_query" and "max_tokens_per_doc".
    """

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            checks.integer("dimensions", self.dimensions, 1)
        for name in ("normalize", "use_activation", "skip_reading_prefix_cache"):
            if getattr(self, name) is not None:
                checks.flag(name, getattr(self, name))
        if {self.normalize, self.use_activation} == {True, False}:
            raise ValueError("use_activation contradicts normalize; pass only one of them")
        if self.task is not None:
            checks.choice("task", self.task, TASKS)
        if self.prompt_name is not None:
            checks.text("prompt_name", self.prompt_name)
        if self.step_tag_id is not None:
            checks.integer("step_tag_id", self.step_tag_id, 0)
        if self.returned_token_ids is not None:
            for label in checks.listed("returned_token_ids", self.returned_token_ids):
                checks.integer("an entry of returned_token_ids", label, 0)
        if self.extra_kwargs is not None:
            _check_extra_kwargs(checks.mapping("extra_kwargs", self.extra_kwargs))


def _check_extra_kwargs(given: dict[str, Any]) -> None:
    for name in given:
        checks.choice("a key of extra_kwargs", name, _EXTRA_KWARGS)
    for name in TEXT_LIMITS:
        checks.integer(name, given.get(name, 0), 0)
    variables = checks.mapping("chat_template_kwargs", given.get("chat_template_kwargs", {}))
    if "chat_template" in variables:
        raise ValueError("chat_template_kwargs holds a template's variables, and no template")
