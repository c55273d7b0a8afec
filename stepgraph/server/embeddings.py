"""`/v1/embeddings`."""

import asyncio
import base64
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stepgraph.config import checks
from stepgraph.outputs import EmbeddingRequestOutput
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.async_engine.stream import RequestAbortedError
from stepgraph.server import fields
from stepgraph.server.admission import read_prompts, response_id
from stepgraph.server.backend import Backend
from stepgraph.server.errors import ApiError, naming_field
from stepgraph.server.fields import read_body
from stepgraph.server.responses import json_response


class Embeddings:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def create(self, request: Request) -> Response:
        """Embed one input or several."""
        backend = self._backend
        if backend.info.generates:
            raise ApiError(400, "the model makes embeddings only with --runner pooling", "model")
        body = read_body(request, fields.EMBEDDING, ["input"])
        with naming_field(body, "input"):
            model = backend.models.find(body.get("model"))
            header = {"id": response_id("embd", body), "created": int(time.time())}
            encoding = body.get("encoding_format", "float")
            checks.choice("encoding_format", encoding, ["float", "base64"])
            prompts = read_prompts("input", body["input"])
            params = PoolingParams(
                dimensions=body.get("dimensions"), normalize=body.get("normalize")
            )
            backend.admission.reserve(request, len(prompts))
            stream = backend.admission.add(request, body, model, prompts, params)
            try:
                outputs = {position: output async for position, output in stream}
            except RequestAbortedError:
                raise ApiError(503, "the server paused or stopped first; try later") from None
        return await asyncio.to_thread(_response, header | {"model": model.name}, outputs, encoding)


def _response(
    header: dict[str, Any], outputs: dict[int, EmbeddingRequestOutput], encoding: str
) -> Response:
    data = []
    for index, output in sorted(outputs.items()):
        vector = output.outputs.data
        embedding = (
            vector.tolist() if encoding == "float" else base64.b64encode(vector.data).decode()
        )
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    num_tokens = sum(len(output.prompt_token_ids) for output in outputs.values())
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return json_response(header | {"object": "list", "data": data, "usage": usage})
