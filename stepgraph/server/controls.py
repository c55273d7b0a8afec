"""The routes that change the engine. They exist only if a flag turns them on."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, Any

from fastapi import Query
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from stepgraph.async_llm import EngineDeadError
from stepgraph.config import checks
from stepgraph.runtime.engine.feature import EngineNotReadyError
from stepgraph.server import fields
from stepgraph.server.backend import Backend
from stepgraph.server.errors import ApiError, naming_field
from stepgraph.server.fields import flag, read_body
from stepgraph.server.responses import json_response

_DRAIN_SECONDS = 120


class Controls:
    """The routes of --dev-mode."""

    def __init__(self, backend: Backend) -> None:
        self._engine = backend.engine

    async def sleep(self, level: int = 1, mode: str = "abort") -> Response:
        await _shielded(self._engine.sleep(level, mode), "level", "mode")
        return Response()

    async def wake_up(self, tags: Annotated[list[str] | None, Query()] = None) -> Response:
        await _shielded(self._engine.wake_up(tags), "tags")
        return Response()

    async def is_sleeping(self) -> Response:
        return json_response({"is_sleeping": await self._engine.is_sleeping()})

    async def pause(
        self,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> Response:
        pausing = self._engine.pause_generation(
            mode=mode,
            wait_for_inflight_requests=wait_for_inflight_requests,
            clear_cache=clear_cache,
        )
        await _shielded(pausing, "mode")
        return json_response({"status": "paused"})

    async def resume(self) -> Response:
        await _shielded(self._engine.resume_generation())
        return json_response({"status": "resumed"})

    async def is_paused(self) -> Response:
        return json_response({"is_paused": await self._engine.is_paused()})

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_external: bool = False
    ) -> Response:
        await _shielded(self._engine.reset_prefix_cache(reset_running_requests, reset_external))
        return json_response({"success": True})

    async def collective_rpc(self, request: Request) -> Response:
        """Call a worker's method by its name. A result that JSON lacks comes as its text."""
        body = read_body(request, fields.COLLECTIVE_RPC, ["method"])
        try:
            results = await _shielded(self._engine.collective_rpc(**body), *body)
        except (ApiError, EngineDeadError):
            raise
        except Exception as error:  # the method and its arguments are the caller's
            raise ApiError(400, f"the method raised {error!r}", "method") from None
        return json_response({"results": to_jsonable_python(results, fallback=str)})

    async def server_info(self) -> Response:
        config = vars(self._engine.client.config) | {"hf_token": None}
        return json_response({"vllm_config": to_jsonable_python(config, fallback=str)})

    async def get_world_size(self) -> Response:
        return json_response({"world_size": self._engine.client.config.world_size})


class Adapters:
    """The routes of --allow-runtime-lora-updating."""

    def __init__(self, backend: Backend) -> None:
        self._models = backend.models

    async def load(self, request: Request) -> Response:
        body = read_body(request, fields.LOAD_LORA, ["lora_name", "lora_path"])
        with naming_field(body):
            name = checks.text("lora_name", body["lora_name"])
            replaces = flag(body, "load_inplace")
        loading = self._models.load(name, body["lora_path"], replaces)
        await _shielded(loading, "lora_name", "lora_path")
        return PlainTextResponse(f"The adapter {name!r} is loaded.")

    async def unload(self, request: Request) -> Response:
        body = read_body(request, fields.UNLOAD_LORA, ["lora_name"])
        with naming_field(body):
            name = checks.text("lora_name", body["lora_name"])
        await self._models.unload(name)
        return PlainTextResponse(f"The adapter {name!r} is unloaded.")


class Scaling:
    """The routes of --enable-elastic-ep. Owns the task of the change that is under way."""

    def __init__(self, backend: Backend) -> None:
        self._engine = backend.engine
        self._change: asyncio.Task[None] | None = None

    async def scale(self, request: Request) -> Response:
        body = read_body(request, fields.SCALE, ["new_data_parallel_size"])
        if self._is_scaling:
            raise ApiError(409, "the engine is being scaled already; try when that has ended")
        size = body["new_data_parallel_size"]
        drain_timeout = body.get("drain_timeout", _DRAIN_SECONDS)
        self._change = asyncio.create_task(self._engine.scale_elastic_ep(size, drain_timeout))
        try:
            await _shielded(self._change, *fields.SCALE)
        except TimeoutError as error:
            raise ApiError(408, str(error), "drain_timeout") from None
        except EngineNotReadyError as error:
            raise ApiError(409, str(error)) from None
        except EngineDeadError:
            raise
        except RuntimeError as error:
            raise ApiError(500, str(error)) from None
        return json_response({"message": f"Scaled to {size} data parallel engines"})

    async def is_scaling(self) -> Response:
        return json_response({"is_scaling_elastic_ep": self._is_scaling})

    @property
    def _is_scaling(self) -> bool:
        return self._change is not None and not self._change.done()


async def _shielded(change: Awaitable[Any], *params: str) -> Any:
    """A client that leaves must not leave the engine half changed."""
    with naming_field(params):
        return await asyncio.shield(change)
