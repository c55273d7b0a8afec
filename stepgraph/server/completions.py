"""`/v1/completions`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stepgraph.outputs import CompletionOutput, RequestOutput
from stepgraph.protocol.logprobs import (
    completion_logprobs,
    describe_logprobs,
    vllm_prompt_logprobs,
)
from stepgraph.protocol.request_fields import parse_request
from stepgraph.sampling_params import SamplingParams
from stepgraph.server import fields
from stepgraph.server.admission import read_prompts
from stepgraph.server.backend import Backend
from stepgraph.server.errors import naming_field
from stepgraph.server.fields import Body, flag, read_body, shared_fields
from stepgraph.server.generation import Reply, SamplingDefaults


class Completions:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._defaults = SamplingDefaults(backend.info.default_sampling)

    async def create(self, request: Request) -> Response:
        """Complete one prompt or several."""
        backend = self._backend
        backend.require_generation()
        body = read_body(request, fields.COMPLETION, ["prompt"])
        with naming_field(body):
            model = backend.models.find(body.get("model"))
            prompts = read_prompts("prompt", body["prompt"])
            params = self._params(body)
            reply = _CompletionReply(body, model.name, params, backend)
            backend.admission.reserve(request, len(prompts) * params.n)
            stream = backend.admission.add(request, body, model, prompts, params)
            return await reply.respond(stream, backend.info.max_model_len)

    def _params(self, body: Body) -> SamplingParams:
        sampling = parse_request(shared_fields(body) | {"echo": False}).sampling
        if flag(body, "echo"):
            if sampling.get("logprobs") is not None:
                sampling.setdefault("prompt_logprobs", sampling["logprobs"])
            elif sampling.get("max_tokens") == 0 or "logprob_token_ids" in sampling:
                sampling.setdefault("prompt_logprobs", 0)
        return self._defaults.params(sampling, body)


class _CompletionReply(Reply):
    id_prefix = "cmpl"
    object_name = chunk_object_name = "text_completion"

    def __init__(self, body: Body, model: str, params: SamplingParams, backend: Backend) -> None:
        super().__init__(body, model, params, backend.settings.return_tokens_as_token_ids)
        self._echo_tokenizer = backend.tokenizer if flag(body, "echo") else None
        self._is_truncated = "truncate_prompt_tokens" in body
        self._returns_prompt_logprobs = "prompt_logprobs" in body
        self._offsets: dict[int, int] = {}  # by choice that has begun: the length of its tokens
        self._first_outputs: dict[int, RequestOutput] = {}  # only they have the prompt's logprobs

    def _whole(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        choices = [
            self._choice(position, output, completion)
            for position, output in enumerate(outputs)
            for completion in output.outputs
        ]
        return {"choices": choices}

    def _chunks(self, position: int, output: RequestOutput) -> list[dict[str, Any]]:
        first = self._first_outputs.setdefault(position, output)
        return [{"choices": [self._choice(position, first, x)]} for x in output.outputs]

    def _choice(
        self, position: int, first: RequestOutput, completion: CompletionOutput
    ) -> dict[str, Any]:
        index = position * self._params.n + completion.index
        choice = {"index": index, "text": completion.text, "logprobs": None}
        choice |= self._ending(completion)
        records = None if completion.logprobs is None else self._records(completion.logprobs)
        if index in self._offsets:
            return choice | self._logprobs(index, records)

        self._offsets[index] = 0
        if self._returns_token_ids:
            choice["prompt_token_ids"] = first.prompt_token_ids
        if self._returns_prompt_logprobs and first.prompt_logprobs is not None:
            scores = describe_logprobs(first.prompt_logprobs)
            choice["prompt_logprobs"] = vllm_prompt_logprobs(scores)
        if self._echo_tokenizer:
            return choice | self._echoed(index, first, completion.text, records)
        return choice | self._logprobs(index, records)

    def _echoed(
        self, index: int, first: RequestOutput, text: str, records: list[Any] | None
    ) -> dict[str, Any]:
        """A choice's text and logprobs, with the prompt's before them."""
        tokenizer = self._echo_tokenizer
        assert tokenizer
        prompt = first.prompt
        if prompt is None or self._is_truncated:
            prompt = tokenizer.decode(first.prompt_token_ids, skip_special_tokens=False)
        if first.prompt_logprobs is None or (records is None and self._params.logprobs is None):
            return {"text": prompt + text}

        token_id = first.prompt_token_ids[0]
        token = None if self._tokens_as_ids else tokenizer.continuations([], [token_id])[0]
        unscored = [{"token_id": token_id, "decoded_token": token, "logprob": None}]
        scored = self._records(first.prompt_logprobs)[1:]
        echoed = self._logprobs(index, [unscored, *scored, *(records or ())])
        for name in ("token_logprobs", "top_logprobs"):  # nothing predicts the first token
            echoed["logprobs"][name][0] = None
        return echoed | {"text": prompt + text}

    def _logprobs(self, index: int, records: list[Any] | None) -> dict[str, Any]:
        if records is None:
            return {}
        logprobs = completion_logprobs(records, self._offsets[index])
        self._offsets[index] += sum(map(len, logprobs["tokens"]))
        return {"logprobs": logprobs}
