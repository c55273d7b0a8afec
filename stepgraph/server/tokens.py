"""`/tokenize` and `/detokenize`."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stepgraph.config import checks
from stepgraph.protocol.request_fields import parse_request
from stepgraph.sampling_params import SamplingParams
from stepgraph.server import fields
from stepgraph.server.backend import Backend
from stepgraph.server.conversations import Conversations
from stepgraph.server.errors import naming_field
from stepgraph.server.fields import Body, flag, read_body, shared_fields
from stepgraph.server.responses import json_response
from stepgraph.server.settings import MAX_TOKENIZE_CHARACTERS


class Tokens:
    def __init__(self, backend: Backend, conversations: Conversations) -> None:
        self._backend = backend
        self._conversations = conversations

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt, or of a conversation as its template renders it."""
        return await self._answer(request, fields.TOKENIZE, self._tokenize)

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        return await self._answer(request, fields.DETOKENIZE, self._detokenize)

    async def _answer(
        self, request: Request, names: Collection[str], work: Callable[[Body], Any]
    ) -> Response:
        body = read_body(request, names)
        with naming_field(body):
            self._backend.models.find(body.get("model"))
            self._backend.admission.reserve(request, 1)
            return json_response(await asyncio.to_thread(work, body))

    def _tokenize(self, body: Body) -> dict[str, Any]:
        tokenizer = self._backend.tokenizer
        if ("prompt" in body) == ("messages" in body):
            raise ValueError("the request needs either prompt or messages")
        with_strings = flag(body, "return_token_strs")
        adds_special = flag(body, "add_special_tokens", "prompt" in body)
        given = parse_request(shared_fields(body))
        if "messages" in body:
            chat = self._conversations.prepare(given, SamplingParams(), adds_special)
            tokens = chat.prompt["prompt_token_ids"]
        else:
            text = checks.text("prompt", body["prompt"])
            if len(text) > MAX_TOKENIZE_CHARACTERS:
                checks.refuse("prompt", f"at most {MAX_TOKENIZE_CHARACTERS:,} characters", text)
            (tokens,) = tokenizer.encode([text], adds_special)
        strings = (
            self._backend.engine.tokenizer.convert_ids_to_tokens(tokens) if with_strings else None
        )
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": self._backend.info.max_model_len,
            "token_strs": strings,
        }

    def _detokenize(self, body: Body) -> dict[str, Any]:
        tokens = checks.listed("tokens", body.get("tokens"), MAX_TOKENIZE_CHARACTERS)
        for token in tokens:
            checks.integer("an id in tokens", token, 0)
        return {"prompt": self._backend.tokenizer.decode(tokens, skip_special_tokens=False)}
