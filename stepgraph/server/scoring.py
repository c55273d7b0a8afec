"""`/score`, and `/rerank` as Cohere's and Jina's clients call it."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stepgraph.config import checks
from stepgraph.pooling_params import TEXT_LIMITS
from stepgraph.runtime.pooling.scoring import ScoringJob
from stepgraph.server import fields
from stepgraph.server.backend import Backend
from stepgraph.server.errors import ApiError, naming_field
from stepgraph.server.fields import Body, flag, read_body
from stepgraph.server.pooling import read_params, run_pooling
from stepgraph.server.responses import json_response
from stepgraph.server.settings import MAX_PROMPTS


class Scoring:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def score(self, request: Request) -> Response:
        """Score one query against each document, or each query against its own."""
        self._backend.require_pooling()
        body = read_body(request, fields.SCORE)
        query_field = _the_one_given(body, fields.SCORE_QUERIES)
        document_field = _the_one_given(body, fields.SCORE_DOCUMENTS)
        with naming_field(body, document_field):
            queries = _texts(query_field, body[query_field])
            documents = _texts(document_field, body[document_field])
            header, scores = await self._run(request, body, "score", queries, documents)
        data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(scores)]
        return json_response(header | {"object": "list", "data": data})

    async def rerank(self, request: Request) -> Response:
        """Sort documents by their scores for a query, the best first."""
        self._backend.require_pooling()
        body = read_body(request, fields.RERANK, ["query", "documents"])
        with naming_field(body, "documents"):
            query = checks.text("query", body["query"])
            documents = _texts("documents", body["documents"])
            top_n = checks.integer("top_n", body.get("top_n", 0), 0) or len(documents)
            returns_documents = flag(body, "return_documents", default=True)
            header, scores = await self._run(request, body, "rerank", [query], documents)
        results = []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            if returns_documents:
                result["document"] = {"text": documents[index]}
            results.append(result)
        return json_response(header | {"results": results})

    async def _run(
        self, request: Request, body: Body, id_prefix: str, queries: list[str], documents: list[str]
    ) -> tuple[dict[str, Any], list[float]]:
        """The response's header, and each pair's score."""
        backend = self._backend
        pooling = backend.require_pooling()
        params = read_params(body, extra_kwargs=_extra_kwargs(body))
        # Cutting texts takes time, so their room in the queue is taken first.
        backend.admission.reserve(request, len(documents) + (0 if pooling.labels else len(queries)))
        job = await asyncio.to_thread(
            ScoringJob, queries, documents, params, pooling, backend.tokenizer
        )
        results = await run_pooling(
            backend, request, body, id_prefix, job.prompts, job.params, job.positions
        )
        scored = await asyncio.to_thread(job.scores, results.outputs)
        return results.header, [output.outputs.score for output in scored]


def _the_one_given(body: Body, names: tuple[str, ...]) -> str:
    given = [name for name in names if name in body]
    if len(given) != 1:
        raise ApiError(400, f"the request needs exactly one of {', '.join(names)}", names[0])
    return given[0]


def _texts(name: str, given: Any) -> list[str]:
    """From one text or a list. Jina's API also writes a text as {"text": ...}."""
    texts = checks.listed(name, given if isinstance(given, list) else [given], MAX_PROMPTS)
    if not texts:
        raise ValueError(f"{name} is empty")
    for index, text in enumerate(texts):
        is_wrapped = isinstance(text, dict) and text.keys() == {"text"}
        texts[index] = checks.text(f"an entry of {name}", text["text"] if is_wrapped else text)
    return texts


def _extra_kwargs(body: Body) -> dict[str, Any]:
    extra = {name: body[name] for name in TEXT_LIMITS if name in body}
    variables = checks.mapping("chat_template_kwargs", body.get("chat_template_kwargs", {}))
    if "instruction" in body:
        variables.setdefault("instruction", checks.text("instruction", body["instruction"]))
    return extra | ({"chat_template_kwargs": variables} if variables else {})
