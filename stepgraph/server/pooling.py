"""`/v1/embeddings`, `/classify` and `/pooling`: one result for each input."""

import asyncio
import base64
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from stepgraph.config import checks
from stepgraph.outputs import ClassificationRequestOutput, PoolingRequestOutput
from stepgraph.pooling_params import PoolingParams
from stepgraph.protocol.request_fields import parse_request
from stepgraph.runtime.async_engine.stream import RequestAbortedError
from stepgraph.server import fields
from stepgraph.server.admission import read_prompts, response_id
from stepgraph.server.backend import Backend
from stepgraph.server.conversations import Conversations
from stepgraph.server.errors import ApiError, naming_field
from stepgraph.server.fields import Body, read_body
from stepgraph.server.media import MediaPolicy
from stepgraph.server.responses import json_response

_PARAMS = (
    "dimensions",
    "normalize",
    "prompt_name",
    "returned_token_ids",
    "step_tag_id",
    "use_activation",
)
_TEMPLATE_FIELDS = (
    "add_generation_prompt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
)

_Item = Callable[[PoolingRequestOutput], dict[str, Any]]
"""Makes an output's entry in a response's `data`."""


class PoolingResults(NamedTuple):
    header: dict[str, Any]
    """The response's id, time, model and usage."""
    outputs: list[PoolingRequestOutput]


async def run_pooling(
    backend: Backend,
    request: Request,
    body: Body,
    id_prefix: str,
    prompts: Sequence[dict[str, Any]],
    params: Any,
    positions: Sequence[int] | None = None,
) -> PoolingResults:
    """The prompts must have their room in the queue."""
    model = backend.models.find(body.get("model"))
    header = {"id": response_id(id_prefix, body), "created": int(time.time()), "model": model.name}
    stream = backend.admission.add(request, body, model, prompts, params, positions)
    try:
        by_position = {position: output async for position, output in stream}
    except RequestAbortedError:
        raise ApiError(503, "the server paused or stopped first; try later") from None
    outputs = [by_position[position] for position in range(len(prompts))]
    num_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return PoolingResults(header | {"usage": usage}, outputs)


def read_params(body: Body, **others: Any) -> PoolingParams:
    return PoolingParams(**{name: body.get(name) for name in _PARAMS}, **others)


class Pooling:
    def __init__(self, backend: Backend, conversations: Conversations) -> None:
        self._backend = backend
        self._conversations = conversations
        self._media = MediaPolicy(backend.settings)

    async def embed(self, request: Request) -> Response:
        """Embed one input or several."""
        body = self._read_body(request, fields.EMBEDDING)
        item = partial(_array_item, "embedding", "embedding", _encoding(body))
        return await self._respond(request, body, "embed", "embd", item)

    async def classify(self, request: Request) -> Response:
        """Give each input a probability for each label."""
        body = self._read_body(request, fields.CLASSIFY)
        item = partial(_classification_item, self._backend.require_pooling().labels)
        return await self._respond(request, body, "classify", "classify", item)

    async def pool(self, request: Request) -> Response:
        """Run any pooling task. A token task has a row for each token."""
        body = self._read_body(request, fields.POOLING)
        item = partial(_array_item, "pooling", "data", _encoding(body))
        task = body.get("task", self._backend.info.tasks[0])
        return await self._respond(request, body, task, "pool", item)

    def _read_body(self, request: Request, known: Collection[str]) -> Body:
        self._backend.require_pooling()
        body = read_body(request, known)
        if ("input" in body) == ("messages" in body):
            raise ApiError(400, "the request needs the field 'input', or else 'messages'", "input")
        for name in _TEMPLATE_FIELDS:
            if name in body and "input" in body:
                raise ApiError(400, f"{name} is only for messages", name)
        return body

    async def _respond(
        self, request: Request, body: Body, task: Any, id_prefix: str, item: _Item
    ) -> Response:
        backend = self._backend
        with naming_field(body, "input" if "input" in body else "messages"):
            params = read_params(body, task=task)
            _require_task(backend, task)
            if "input" in body:
                prompts = read_prompts("input", body["input"])
                backend.admission.reserve(request, len(prompts))
            else:
                backend.admission.reserve(request, 1)
                prompts = [await asyncio.to_thread(self._render, body)]
                if media := prompts[0].get("multi_modal_data"):
                    media["image"] = await self._media.resolve(media["image"])
            results = await run_pooling(backend, request, body, id_prefix, prompts, params)
        return await asyncio.to_thread(_response, results, item)

    def _render(self, body: Body) -> dict[str, Any]:
        given = {name: body[name] for name in ("messages", *_TEMPLATE_FIELDS) if name in body}
        options = parse_request(given).template_options
        if options.get("add_generation_prompt") is None:  # no answer follows
            options["add_generation_prompt"] = False
        return self._conversations.render(body["messages"], options)


def _require_task(backend: Backend, task: str) -> None:
    if task not in backend.info.tasks:
        known = " and ".join(map(repr, backend.info.tasks))
        raise ApiError(400, f"the model has no task {task!r}, only {known}", "model")


def _encoding(body: Body) -> str:
    with naming_field(body):
        given = body.get("encoding_format", "float")
        return checks.choice("encoding_format", given, ["float", "base64"])


def _response(results: PoolingResults, item: _Item) -> Response:
    data = [{"index": index} | item(output) for index, output in enumerate(results.outputs)]
    return json_response(results.header | {"object": "list", "data": data})


def _array_item(kind: str, key: str, encoding: str, output: PoolingRequestOutput) -> dict[str, Any]:
    array: np.ndarray = output.outputs.array
    values = array.tolist() if encoding == "float" else base64.b64encode(array.tobytes()).decode()
    return {"object": kind, key: values}


def _classification_item(labels: Sequence[str], output: PoolingRequestOutput) -> dict[str, Any]:
    result = ClassificationRequestOutput.from_base(output, labels).outputs
    return {"label": result.label, "probs": result.probs, "num_classes": result.num_classes}
