"""Scoring queries against documents, by whichever of three methods the model has.

A cross-encoder classifies each pair. With any other model, each distinct text is embedded once,
and a pair's score is the similarity of two vectors, or MaxSim over those of their tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepgraph.config import checks
from stepgraph.models.pooling import DOCUMENT, QUERY, PoolingConfig
from stepgraph.outputs import PoolingRequestOutput, ScoringOutput, ScoringRequestOutput
from stepgraph.pooling_params import TEXT_LIMITS, PoolingParams
from stepgraph.runtime.pooling.activations import unit_length
from stepgraph.runtime.pooling.params import with_task
from stepgraph.runtime.text.tokenizer import Tokenizer


def _max_sim(query: np.ndarray, document: np.ndarray) -> float:
    return (query @ document.T).max(1).sum() if len(document) else 0.0


_SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "cosine": lambda query, document: unit_length(query) @ unit_length(document),
    "dot": np.dot,
    "euclidean": lambda query, document: -np.linalg.norm(query - document),
    "manhattan": lambda query, document: -np.abs(query - document).sum(),
    "maxsim": _max_sim,
    "meanmaxsim": lambda query, document: _max_sim(query, document) / max(len(query), 1),
}


class ScoringJob:
    """Owns one call's pairs. Run `prompts` with `params`, and pass the outputs to `scores`."""

    def __init__(
        self,
        queries: Any,
        documents: Any,
        params: Any,
        pooling: PoolingConfig,
        tokenizer: Tokenizer,
    ) -> None:
        """`queries` is one text for all documents, or one for each."""
        self._pooling = pooling
        task = _scoring_task(pooling)
        params = with_task(params, task)
        extra = dict(params.extra_kwargs or {})
        query_limit, document_limit = (extra.pop(name, 0) for name in TEXT_LIMITS)
        params = replace(params, extra_kwargs=extra or None)
        queries = _texts("queries", queries, query_limit, tokenizer)
        documents = _texts("documents", documents, document_limit, tokenizer)
        if len(queries) == 1:
            queries *= len(documents)
        if len(queries) != len(documents):
            raise ValueError(
                f"there are {len(queries)} queries for {len(documents)} documents; "
                "pass one query, or one for each document"
            )

        self.prompts: list[dict[str, str]]
        self.params: PoolingParams | list[PoolingParams] = params
        self.positions: list[int] | None = None
        """For embeddings: the first pair that has each prompt, which an error's message names."""
        self._pairs: list[tuple[int, int]] | None = None
        """For embeddings: the indices in `prompts` of each pair's texts."""
        pairs = zip(queries, documents, strict=True)
        if task == "classify":
            self.prompts = [{"prompt": query, "text_pair": document} for query, document in pairs]
            return
        query_indices = {text: index for index, text in enumerate(dict.fromkeys(queries))}
        distinct = enumerate(dict.fromkeys(documents), len(query_indices))
        document_indices = {text: index for index, text in distinct}
        self._pairs = [(query_indices[query], document_indices[text]) for query, text in pairs]
        self.prompts = [{"prompt": text} for text in (*query_indices, *document_indices)]
        self.positions = [*_first_positions(queries), *_first_positions(documents)]
        for_query, for_document = _params_by_role(params, pooling)
        self.params = [for_query] * len(query_indices) + [for_document] * len(document_indices)

    def scores(self, outputs: Sequence[PoolingRequestOutput]) -> list[ScoringRequestOutput]:
        if self._pairs is None:
            return list(map(ScoringRequestOutput.from_base, outputs))
        name = self._pooling.similarity
        if self._pooling.tasks[0] == "token_embed" and not self._pooling.late_interaction:
            name = "maxsim"
        similarity = _SIMILARITIES[name]
        return [
            _compare(outputs[first], outputs[second], similarity) for first, second in self._pairs
        ]


def _scoring_task(pooling: PoolingConfig) -> str:
    if not pooling.labels:
        return pooling.tasks[0]
    pooling.require_task("classify")
    if len(pooling.labels) != 1:
        raise ValueError(
            f"a score needs a model with one label, and this one has {len(pooling.labels)}; "
            "classify takes pairs too, as {'prompt': ..., 'text_pair': ...}"
        )
    return "classify"


def _texts(name: str, given: Any, max_tokens: int, tokenizer: Tokenizer) -> list[str]:
    texts = [given] if isinstance(given, str) else checks.listed(name, given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            checks.refuse(f"entry {index} of {name}", "a text", text)
    if not max_tokens:
        return texts
    texts = tokenizer.shortened([checks.text(name, text) for text in texts], max_tokens, "right")
    return tokenizer.truncate_texts(texts, [max_tokens] * len(texts), "right")


def _first_positions(texts: list[str]) -> list[int]:
    """Where each distinct text first stands."""
    positions: dict[str, int] = {}
    for position, text in enumerate(texts):
        positions.setdefault(text, position)
    return list(positions.values())


def _params_by_role(
    params: PoolingParams, pooling: PoolingConfig
) -> tuple[PoolingParams, PoolingParams]:
    """The params of a query and of a document. A `prompt_name` that is given is the query's."""
    prompts = pooling.prompts
    document = next((x for x in (DOCUMENT, "passage", "corpus") if prompts.get(x)), DOCUMENT)
    if pooling.late_interaction:
        document = DOCUMENT
    elif not (params.prompt_name or prompts[QUERY] or prompts[document]):
        return params, params  # both get the default prompt
    for_query = replace(params, prompt_name=params.prompt_name or QUERY)
    return for_query, replace(params, prompt_name=document)


def _compare(
    query: PoolingRequestOutput,
    document: PoolingRequestOutput,
    similarity: Callable[[np.ndarray, np.ndarray], Any],
) -> ScoringRequestOutput:
    return ScoringRequestOutput(
        f"{query.request_id}_{document.request_id}",
        ScoringOutput(float(similarity(query.outputs.array, document.outputs.array))),
        query.prompt_token_ids + document.prompt_token_ids,
        query.num_cached_tokens + document.num_cached_tokens,
        finished=True,
    )
