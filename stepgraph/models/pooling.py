"""A pooling model as plain data: how texts become tokens, and hidden states a result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stepgraph.models.layers.task_head import LayerSpec
from stepgraph.pooling_params import EMBEDDING_TASKS, TOKEN_TASKS, PoolingParams

QUERY = "query"
DOCUMENT = "document"
"""The names of two prompts that every checkpoint has, if only as empty ones."""

_CALLS = {
    "embed": "embed",
    "classify": "classify",
    "token_embed": 'encode(pooling_task="token_embed")',
    "token_classify": 'encode(pooling_task="token_classify")',
}


@dataclass(frozen=True)
class LabelTokens:
    """The labels of a decoder that classifies with its LM head, as by "no" and "yes"."""

    tokens: tuple[int | str, ...]
    """Ids, or entries of the vocabulary."""
    is_difference: bool
    """There is one label, whose logit is the second token's minus the first one's."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.tokens))


@dataclass(frozen=True)
class QueryExpansion:
    """ColBERT pads a query with mask tokens, whose vectors count in its score."""

    length: int
    is_fixed: bool = True
    """Whether a longer query is truncated to `length`."""
    is_attended: bool = False
    token: str | None = None
    """By default the tokenizer's mask token, or else its EOS."""


@dataclass(frozen=True)
class LateInteraction:
    """How a ColBERT model prepares queries and documents."""

    query_length: int | None = None
    document_length: int | None = None
    expansion: QueryExpansion | None = None
    skiplist: tuple[str, ...] = ()
    """Tokens whose vectors are dropped, such as punctuation."""
    skiplist_roles: tuple[str, ...] = (DOCUMENT,)
    markers: tuple[str, ...] = ()
    """Prompts that stand for one token, which the tokenizer may not know to keep whole."""

    def max_tokens(self, role: str | None) -> int | None:
        if role != QUERY:
            return self.document_length if role == DOCUMENT else None
        if self.expansion and self.expansion.is_fixed:
            return self.expansion.length
        if self.expansion and self.query_length:
            return max(self.query_length, self.expansion.length)
        return self.query_length


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    tasks: tuple[str, ...] = EMBEDDING_TASKS
    """The first is the default."""
    defaults: PoolingParams = field(default_factory=PoolingParams)
    """From `pooler_config`."""
    reason: str = "there is no modules.json"
    """Where these settings came from, for the log."""

    # From text to tokens.
    prompts: Mapping[str, str] = field(default_factory=lambda: {QUERY: "", DOCUMENT: ""})
    default_prompt_name: str | None = None
    lower_case: bool = False
    max_seq_length: int | None = None
    """The checkpoint's limit on a text's tokens."""
    pair_template_kwargs: Mapping[str, Any] | None = None
    """Not None if pairs go through the tokenizer's chat template."""
    concatenates_pairs: bool = False
    """Without a template, a pair is one text."""
    late_interaction: LateInteraction | None = None
    pad_token_id: int | None = None
    """A decoder's classifier reads the last token that is not this one."""

    # From hidden states to a result.
    token_layers: tuple[LayerSpec, ...] = ()
    modes: tuple[str, ...] = ("lasttoken",)
    """sentence-transformers' pooling modes. Their vectors are concatenated."""
    pools_prompt: bool = True
    """Whether the tokens of a named prompt count in the pooling."""
    pooled_layers: tuple[LayerSpec, ...] = ()
    """The task "token_classify" applies them to each token."""
    weight_folders: tuple[str, ...] = ()
    """The checkpoint's subfolders that hold weights of those layers."""
    unused_weights: tuple[str, ...] = ()

    # Embeddings.
    normalize: bool = True
    truncate_dim: int | None = None
    normalize_before_truncation: bool = False
    """A Normalize module runs before `truncate_dim` applies, so the result's norm is below 1."""
    similarity: str = "cosine"

    # Classifiers.
    labels: tuple[str, ...] = ()
    label_tokens: LabelTokens | None = None
    activation: str | None = None
    """None is softmax, or a sigmoid for one label."""
    logit_mean: float = 0.0
    logit_sigma: float = 1.0

    @property
    def embeds(self) -> bool:
        return any(task in EMBEDDING_TASKS for task in self.tasks)

    def require_task(self, task: str) -> None:
        if task in self.tasks:
            return
        calls = " and ".join(_CALLS[name] for name in self.tasks)
        advice = ""
        if task == "embed" and self.labels:
            advice = '. To embed without its classifier, pass pooler_config={"task": "embed"}'
        raise ValueError(f"this model has no task {task!r}, only {calls}{advice}")

    def describe(self) -> str:
        task = self.tasks[0]
        text = "every token" if task in TOKEN_TASKS else " and ".join(self.modes)
        if self.labels:
            return f"{text}, to {len(self.labels)} labels"
        asked = (self.defaults.normalize, self.defaults.use_activation, self.normalize)
        return text + (", normalized" if next(x for x in asked if x is not None) else "")
