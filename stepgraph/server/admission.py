"""Handing a request's prompts to the engine, if the queue has room for them."""

import contextlib
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request

from stepgraph.config import checks
from stepgraph.request_ids import random_uuid
from stepgraph.runtime.async_engine.client import AsyncEngineClient
from stepgraph.runtime.async_engine.stream import OutputStream
from stepgraph.runtime.engine.raw_request import raw_requests
from stepgraph.server.errors import ApiError
from stepgraph.server.fields import Body, flag
from stepgraph.server.models import ServedModel
from stepgraph.server.settings import MAX_PROMPTS


class AdmissionControl:
    """Owns the count of sequences whose requests have not been answered in full."""

    def __init__(self, client: AsyncEngineClient, max_sequences: int) -> None:
        self._client = client
        self._max_sequences = max_sequences
        self._num_sequences = 0

    def reserve(self, request: Request, num_sequences: int) -> None:
        """Count them until the request ends. It comes before rendering, which takes time."""
        limit = f"--max-queued-seqs is {self._max_sequences}"
        if num_sequences > self._max_sequences:
            raise ValueError(f"n times the number of prompts is {num_sequences}, and {limit}")
        if self._num_sequences + num_sequences > self._max_sequences:
            raise ApiError(503, f"the queue is full: {limit}; try later")
        self._count(num_sequences)
        request.state.cleanup.callback(self._count, -num_sequences)

    def add(
        self,
        request: Request,
        body: Body,
        model: ServedModel,
        prompts: Sequence[dict[str, Any]],
        params: Any,
        positions: Sequence[int] | None = None,
    ) -> OutputStream:
        """What has not finished when the request ends is aborted."""
        if "cache_salt" in body:
            prompts = [prompt | {"cache_salt": body["cache_salt"]} for prompt in prompts]
        length = body.get("truncate_prompt_tokens")
        if length is not None:
            checks.integer("truncate_prompt_tokens", length, -1)
        raw = raw_requests(
            prompts,
            params,
            params_name="params",
            priority=checks.integer("priority", body.get("priority", 0), -(2**63), 2**63 - 1),
            lora=model.lora,
            add_special_tokens=flag(body, "add_special_tokens", "messages" not in body),
            truncate_prompt_tokens=length,
            truncation_side=body.get("truncation_side"),
            positions=positions,
        )
        stream = self._client.add(random_uuid(), raw)
        return request.state.cleanup.enter_context(contextlib.closing(stream))

    def _count(self, change: int) -> None:
        self._num_sequences += change


def read_prompts(name: str, given: Any) -> list[dict[str, Any]]:
    """From OpenAI's four forms: a text, token ids, or a list of either."""
    if isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int):
        given = [given]
    if not (isinstance(given, list) and given and all(isinstance(x, str | list) for x in given)):
        checks.refuse(name, "a text, token ids, or a list of either", given)
    return [
        {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for prompt in checks.listed(name, given, MAX_PROMPTS)
    ]


def response_id(prefix: str, body: Body) -> str:
    given = checks.text("request_id", body.get("request_id", ""))
    if len(given) > 256:  # every event of a stream repeats it
        checks.refuse("request_id", "at most 256 characters", given)
    return f"{prefix}-{given or random_uuid()}"
