"""ColBERT's settings, as Stanford's code, PyLate and sentence-transformers save them."""

import string
from dataclasses import replace
from typing import Any

from stepgraph.config import checks
from stepgraph.models.layers.task_head import DenseSpec
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.pooling import DOCUMENT, QUERY, LateInteraction, PoolingConfig, QueryExpansion

_PUNCTUATION = tuple(string.punctuation)
_QUERY_LENGTH = 32
_METADATA_FILE = "artifact.metadata"
_PYLATE_KEYS = (
    "attend_to_expansion_tokens",
    "attend_to_mask_tokens",
    "do_query_expansion",
    "document_length",
    "document_prefix",
    "query_length",
    "query_prefix",
    "skiplist_words",
)


def read_stanford_colbert(checkpoint: Checkpoint) -> PoolingConfig:
    metadata = checkpoint.read_json(_METADATA_FILE) or {}
    markers = {
        QUERY: checks.text("query_token_id", metadata.get("query_token_id") or "[unused0]") + " ",
        DOCUMENT: checks.text("doc_token_id", metadata.get("doc_token_id") or "[unused1]") + " ",
    }
    settings = LateInteraction(
        document_length=_length(metadata, "doc_maxlen"),
        expansion=QueryExpansion(
            _length(metadata, "query_maxlen") or _QUERY_LENGTH,
            is_attended=bool(metadata.get("attend_to_mask_tokens")),
        ),
        skiplist=_PUNCTUATION if metadata.get("mask_punctuation", True) else (),
        markers=tuple(markers.values()),
    )
    size = checks.integer(f"dim in {_METADATA_FILE}", metadata.get("dim", 128), 1)
    return PoolingConfig(
        tasks=("token_embed",),
        reason="the checkpoint's",
        prompts=markers,
        late_interaction=settings,
        token_layers=(DenseSpec("linear", size, bias=False),),
        similarity="maxsim",
    )


def is_pylate(model: dict[str, Any]) -> bool:
    """`model` is config_sentence_transformers.json."""
    return model.get("model_type") == "ColBERT" or any(key in model for key in _PYLATE_KEYS)


def with_pylate_settings(config: PoolingConfig, model: dict[str, Any]) -> PoolingConfig:
    prompts = dict(config.prompts)
    markers = []
    for role in (QUERY, DOCUMENT):
        if marker := checks.text(f"{role}_prefix", model.get(f"{role}_prefix") or ""):
            markers.append(marker)
            prompts[role] = marker + prompts[role].removeprefix(marker)
    query_length = _length(model, "query_length")
    expansion = None
    if model.get("do_query_expansion") is not False:
        is_attended = model.get("attend_to_expansion_tokens", model.get("attend_to_mask_tokens"))
        expansion = QueryExpansion(query_length or _QUERY_LENGTH, is_attended=bool(is_attended))
    words = model.get("skiplist_words")
    settings = LateInteraction(
        query_length=query_length,
        document_length=_length(model, "document_length"),
        expansion=expansion,
        skiplist=_PUNCTUATION if words is None else _words("skiplist_words", words),
        markers=tuple(markers),
    )
    return replace(config, prompts=prompts, late_interaction=settings, normalize=True)


def multi_vector_settings(transformer: dict[str, Any], mask: dict[str, Any]) -> LateInteraction:
    """From the settings of sentence-transformers' Transformer and MultiVectorMask modules."""
    expansion = None
    if stated := checks.mapping("query_expansion", transformer.get("query_expansion") or {}):
        for name in stated:
            checks.choice(
                "a key of query_expansion", name, ["strategy", "length", "attend", "token"]
            )
        expansion = QueryExpansion(
            length=checks.integer("query_expansion's length", stated.get("length"), 1),
            is_fixed=checks.choice("strategy", stated.get("strategy"), ["fixed", "min"]) == "fixed",
            is_attended=bool(stated.get("attend")),
            token=stated.get("token"),
        )
    return LateInteraction(
        query_length=_length(transformer, "query_length"),
        document_length=_length(transformer, "document_length"),
        expansion=expansion,
        skiplist=_words("skiplist_words", mask.get("skiplist_words") or []),
        skiplist_roles=_words("skiplist_tasks", mask.get("skiplist_tasks", [DOCUMENT])),
    )


def _length(settings: dict[str, Any], name: str) -> int | None:
    return None if settings.get(name) is None else checks.integer(name, settings[name], 1)


def _words(name: str, given: Any) -> tuple[str, ...]:
    return tuple(checks.text(f"an entry of {name}", word) for word in checks.listed(name, given))
