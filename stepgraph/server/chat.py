"""`/v1/chat/completions`."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stepgraph.outputs import CompletionOutput, RequestOutput
from stepgraph.protocol.logprobs import chat_logprobs, describe_logprobs, vllm_prompt_logprobs
from stepgraph.protocol.request_fields import parse_request
from stepgraph.runtime.generation.default_params import chat_defaults
from stepgraph.runtime.text.parsing.chats import PreparedChat
from stepgraph.runtime.text.parsing.message import MessageParser
from stepgraph.server import fields
from stepgraph.server.backend import Backend
from stepgraph.server.conversations import Conversations
from stepgraph.server.errors import naming_field
from stepgraph.server.fields import Body, flag, read_body, shared_fields
from stepgraph.server.generation import Reply, SamplingDefaults
from stepgraph.server.media import MediaPolicy


class ChatCompletions:
    def __init__(self, backend: Backend, conversations: Conversations) -> None:
        self._backend = backend
        self._conversations = conversations
        self._defaults = SamplingDefaults(chat_defaults(backend.info.default_sampling))
        self._media = MediaPolicy(backend.settings)

    async def create(self, request: Request) -> Response:
        """Answer a conversation."""
        backend = self._backend
        backend.require_generation()
        body = read_body(request, fields.CHAT, ["messages"])
        with naming_field(body, "messages"):
            model = backend.models.find(body.get("model"))
            given = parse_request(shared_fields(body))
            params = self._defaults.params(given.sampling, body)
            backend.admission.reserve(request, params.n)
            adds_special = flag(body, "add_special_tokens")
            chat = await asyncio.to_thread(self._conversations.prepare, given, params, adds_special)
            reply = _ChatReply(body, model.name, chat, backend)
            if media := chat.prompt.get("multi_modal_data"):
                media["image"] = await self._media.resolve(media["image"])
            prompt = chat.prompt | given.prompt
            stream = backend.admission.add(request, body, model, [prompt], chat.params)
            try:
                return await reply.respond(stream, backend.info.max_model_len)
            except ValueError as error:
                raise ValueError(chat.describe_refusal(error)) from None


class _ChatReply(Reply):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_object_name = "chat.completion.chunk"

    def __init__(self, body: Body, model: str, chat: PreparedChat, backend: Backend) -> None:
        super().__init__(body, model, chat.params, backend.settings.return_tokens_as_token_ids)
        self._chat = chat
        self._parsers: list[MessageParser] = []

    def _whole(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        (output,) = outputs
        choices = []
        for completion in output.outputs:
            parser = self._chat.parse(completion.text, completion.token_ids)
            message = parser.message() | {"refusal": None}
            choices.append({"message": message} | self._choice(completion, parser))
        return {"choices": choices} | self._about_prompt(output)

    def _chunks(self, position: int, output: RequestOutput) -> list[dict[str, Any]]:
        chunks = [] if self._parsers else self._openings(output)
        for completion in output.outputs:
            parser = self._parsers[completion.index]
            delta = parser.feed(completion.text, completion.finished(), completion.token_ids)
            if delta or completion.finished() or completion.logprobs or self._returns_token_ids:
                chunks.append({"choices": [{"delta": delta} | self._choice(completion, parser)]})
        return chunks

    def _openings(self, output: RequestOutput) -> list[dict[str, Any]]:
        self._parsers = [self._chat.parser() for _ in range(self._params.n)]
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        chunks = [{"choices": [{"index": index} | opening]} for index in range(self._params.n)]
        chunks[0] |= self._about_prompt(output)
        return chunks

    def _choice(self, completion: CompletionOutput, parser: MessageParser) -> dict[str, Any]:
        choice = {"index": completion.index, "logprobs": None} | self._ending(completion)
        if completion.finish_reason:
            choice["finish_reason"] = parser.finish_reason(completion.finish_reason)
        if completion.logprobs is not None:
            num_top = -1 if self._params.logprob_token_ids else self._params.logprobs or 0
            choice["logprobs"] = chat_logprobs(self._records(completion.logprobs), num_top)
        return choice

    def _about_prompt(self, output: RequestOutput) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if self._returns_token_ids:
            about["prompt_token_ids"] = output.prompt_token_ids
        if output.prompt_logprobs is not None:
            scores = describe_logprobs(output.prompt_logprobs)
            about["prompt_logprobs"] = vllm_prompt_logprobs(scores)
        return about
