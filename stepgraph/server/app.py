"""The ASGI application: its routes, middleware and error handlers."""

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

import stepgraph
from stepgraph.async_llm import EngineDeadError
from stepgraph.server import fields
from stepgraph.server.access import AccessMiddleware
from stepgraph.server.audio import Audio
from stepgraph.server.backend import Backend
from stepgraph.server.chat import ChatCompletions
from stepgraph.server.completions import Completions
from stepgraph.server.controls import Adapters, Controls, Scaling
from stepgraph.server.conversations import Conversations
from stepgraph.server.errors import ApiError
from stepgraph.server.lifetime import LifetimeMiddleware
from stepgraph.server.pooling import Pooling
from stepgraph.server.responses import error_response
from stepgraph.server.scoring import Scoring
from stepgraph.server.status import Status
from stepgraph.server.tokens import Tokens

_Route = tuple[str, str, Callable[..., Any], Mapping[str, Any] | None]
"""A method, a path, its handler, and the fields of its body."""


def build_app(backend: Backend) -> FastAPI:
    settings = backend.settings
    app = FastAPI(
        title="stepgraph",
        version=stepgraph.__version__,
        root_path=settings.root_path,
        docs_url=None,  # its page loads scripts from another host
        redoc_url=None,
    )
    for method, path, handler, body in _routes(backend):
        schema = fields.openapi_body(body) if body else None
        app.add_api_route(path, handler, methods=[method], openapi_extra=schema)
    for kind in (ApiError, EngineDeadError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _on_error)

    # The last one added sees a request first. A browser's preflight has no key.
    app.add_middleware(LifetimeMiddleware)
    app.add_middleware(AccessMiddleware, settings=settings)
    if origins := settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _routes(backend: Backend) -> list[_Route]:
    conversations = Conversations(backend)
    tokens = Tokens(backend, conversations)
    status = Status(backend)
    audio = Audio(backend)
    chats = ChatCompletions(backend, conversations)
    pooling = Pooling(backend, conversations)
    scoring = Scoring(backend)
    routes: list[_Route] = [
        ("POST", "/v1/chat/completions", chats.create, fields.CHAT),
        ("POST", "/v1/completions", Completions(backend).create, fields.COMPLETION),
        ("POST", "/v1/audio/transcriptions", audio.transcribe, fields.AUDIO),
        ("POST", "/v1/audio/translations", audio.translate, fields.AUDIO),
        ("POST", "/v1/embeddings", pooling.embed, fields.EMBEDDING),
        ("POST", "/classify", pooling.classify, fields.CLASSIFY),
        ("POST", "/pooling", pooling.pool, fields.POOLING),
        *(("POST", f"{x}/score", scoring.score, fields.SCORE) for x in ("", "/v1")),
        *(("POST", f"{x}/rerank", scoring.rerank, fields.RERANK) for x in ("", "/v1", "/v2")),
        ("POST", "/tokenize", tokens.tokenize, fields.TOKENIZE),
        ("POST", "/detokenize", tokens.detokenize, fields.DETOKENIZE),
        ("GET", "/v1/models", status.models, None),
        ("GET", "/v1/models/{name:path}", status.model, None),
        ("GET", "/health", status.health, None),
        ("GET", "/ping", status.health, None),
        ("POST", "/ping", status.health, None),
        ("GET", "/version", status.version, None),
        ("GET", "/metrics", status.metrics, None),
    ]
    if backend.settings.allow_runtime_lora_updating:
        adapters = Adapters(backend)
        routes += [
            ("POST", "/v1/load_lora_adapter", adapters.load, fields.LOAD_LORA),
            ("POST", "/v1/unload_lora_adapter", adapters.unload, fields.UNLOAD_LORA),
        ]
    if backend.engine.client.config.enable_elastic_ep:
        scaling = Scaling(backend)
        routes += [
            ("POST", "/scale_elastic_ep", scaling.scale, fields.SCALE),
            ("POST", "/is_scaling_elastic_ep", scaling.is_scaling, None),
        ]
    if backend.settings.dev_mode:
        controls = Controls(backend)
        routes += [
            ("POST", "/sleep", controls.sleep, None),
            ("POST", "/wake_up", controls.wake_up, None),
            ("GET", "/is_sleeping", controls.is_sleeping, None),
            ("POST", "/pause", controls.pause, None),
            ("POST", "/resume", controls.resume, None),
            ("GET", "/is_paused", controls.is_paused, None),
            ("POST", "/reset_prefix_cache", controls.reset_prefix_cache, None),
            ("POST", "/collective_rpc", controls.collective_rpc, fields.COLLECTIVE_RPC),
            ("GET", "/server_info", controls.server_info, None),
            ("GET", "/get_world_size", controls.get_world_size, None),
        ]
    return routes


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error_response(error)
        case EngineDeadError():
            return error_response(ApiError(503, str(error)))
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            response = error_response(ApiError(error.status_code, message))
            response.headers.update(error.headers or {})
            return response
        case RequestValidationError():
            first = error.errors()[0]
            param = first["loc"][1]
            return error_response(ApiError(400, f"{param}: {first['msg']}", param))
    return error_response(ApiError(500, "the server has failed, and its log says why"))
