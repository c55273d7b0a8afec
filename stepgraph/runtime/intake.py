"""From what the caller passed to requests that are sure to run. Bad input stops here."""

import array
import itertools
import time
from collections.abc import Collection, Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph import checks
from stepgraph.config import EngineConfig
from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import RequestMetrics
from stepgraph.runtime.detokenizer import Detokenizer
from stepgraph.runtime.features import Feature
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.requests import Job, Request, Sequence
from stepgraph.runtime.tokenizer import Tokenizer
from stepgraph.sampling_params import SamplingParams

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "prompt_embeds")
_TOKEN_FIELDS = ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids")
_MOST_CHARACTERS_A_TOKEN = 256


@dataclass
class _Prompt:
    text: str | None
    ids: Any
    salt: str
    embeddings: Any


class Intake:
    def __init__(
        self,
        limits: Limits,
        num_blocks: int,
        tokenizer: Tokenizer | None,
        features: list[Feature],
        config: EngineConfig,
    ) -> None:
        self._limits, self._tokenizer, self._features = limits, tokenizer, features
        self._config = config
        self._cache_tokens = limits.longest_in(num_blocks)
        self._ids = itertools.count()

    def requests(self, jobs: Many[Job]) -> list[Request]:
        """All of them, or a `ValueError` that says which one is bad and why."""
        arrival, job = time.time(), None
        try:
            parsed = []
            for job in jobs:
                parsed.append(self._parse(job.prompt))
            texts = [prompt for prompt in parsed if prompt.ids is None]
            self._tokenize(texts, all(x.special_tokens for x in jobs))
            snapshots: dict[int, SamplingParams] = {}
            requests = []
            for job, prompt in zip(jobs, parsed, strict=True):
                if id(job.params) not in snapshots:
                    snapshots[id(job.params)] = self._snapshot(job.params)
                checked = snapshots[id(job.params)], job.priority, self._lora(job.lora)
                requests.append(self._request(prompt, *checked, arrival))
        except ValueError as error:
            if job is None or job.number is None:
                raise
            raise ValueError(f"prompt {job.number}: {error}") from None
        return requests

    def _parse(self, prompt: Any) -> _Prompt:
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        if not isinstance(prompt, Mapping):
            checks.refuse("a prompt", "a string or a dict with 'prompt_token_ids'", prompt)
        for key in prompt.keys() - set(_PROMPT_KEYS):
            if not isinstance(prompt[key], dict | None) or prompt[key]:
                known = checks.nearest(key, _PROMPT_KEYS)
                raise ValueError(f"the prompt key {key!r} is not supported; {known}")
        text, ids, salt, embeddings = map(prompt.get, _PROMPT_KEYS)
        if embeddings is not None:
            ids = self._placeholders(embeddings, ids)
        if text is not None:
            checks.text("the prompt", text)
        if ids is None:
            if text is None:
                raise ValueError("a prompt needs 'prompt' or 'prompt_token_ids'")
            if not text:
                raise ValueError("the prompt is empty")
            if self._tokenizer is None:
                raise ValueError("text prompts need a tokenizer, but skip_tokenizer_init is set")
            if len(text) > self._limits.max_model_len * _MOST_CHARACTERS_A_TOKEN:
                raise ValueError(
                    f"the prompt has {len(text)} characters, far more than "
                    f"max_model_len={self._limits.max_model_len} tokens can hold"
                )
        salt = "" if salt is None else checks.text("cache_salt", salt)
        return _Prompt(text, ids, salt, embeddings)

    def _placeholders(self, embeddings: Any, ids: Any) -> list[int]:
        if not self._config.enable_prompt_embeds:
            raise ValueError("prompt_embeds needs LLM(enable_prompt_embeds=True)")
        if ids is not None:
            raise ValueError("a prompt takes 'prompt_token_ids' or 'prompt_embeds', not both")
        shape = tuple(getattr(embeddings, "shape", ()))
        if len(shape) < 2 or shape[:-2] not in ((), (1,)):
            checks.refuse("prompt_embeds", "a tensor [tokens, size]", shape or embeddings)
        return [0] * shape[-2]

    def _lora(self, given: Any) -> LoRARequest | None:
        if not isinstance(given, LoRARequest | None):
            checks.refuse(
                "lora_request", "a LoRARequest, or a list with one or None a prompt", given
            )
        if given and not self._config.enable_lora:
            raise ValueError("lora_request needs LLM(enable_lora=True)")
        return given

    def _tokenize(self, prompts: list[_Prompt], special_tokens: bool) -> None:
        if prompts and self._tokenizer:
            encoded = self._tokenizer.encode([str(x.text) for x in prompts], special_tokens)
            for prompt, ids in zip(prompts, encoded, strict=True):
                prompt.ids = ids

    def _snapshot(self, given: Any) -> SamplingParams:
        if not isinstance(given, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams, or a list of them", given)
        params = given.snapshot()
        for name in _TOKEN_FIELDS:
            if ids := getattr(params, name):
                checks.integer(f"an id in {name}", max(ids), 0, self._limits.vocab_size - 1)
        for name in ("stop", "bad_words", "structured_outputs", "thinking_token_budget"):
            if self._tokenizer is None and getattr(params, name) not in (None, []):
                raise ValueError(f"{name} needs a tokenizer, but skip_tokenizer_init is set")
        return params

    def _request(
        self,
        prompt: _Prompt,
        params: SamplingParams,
        priority: Any,
        lora: LoRARequest | None,
        arrival: float,
    ) -> Request:
        tokens = self._token_array(prompt.ids)
        request_id = str(next(self._ids))
        salt: bytes | None = b"shared:" + prompt.salt.encode()
        if not self._config.enable_prefix_caching:  # its own completions still share the prompt
            salt = b"own:" + request_id.encode() if params.n > 1 else None
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        request = Request(
            request_id,
            prompt.text,
            tokens.tolist(),
            params,
            priority,
            salt,
            RequestMetrics(arrival),
            salted=bool(prompt.salt),
            lora=lora,
            embeddings=prompt.embeddings,
        )

        longest = min(self._limits.max_model_len, self._cache_tokens + 1)  # the last is not cached
        limit = min(longest, len(tokens) + (params.max_tokens or longest))
        for index in range(params.n):
            sequence = Sequence(request, index, tokens, limit)
            sequence.seed = ((params.seed or 0) + index) % 2**64
            if self._tokenizer and params.detokenize:
                sequence.text = Detokenizer(self._tokenizer, params, len(tokens))
            request.sequences.append(sequence)
        for feature in self._features:
            feature.check(request)
        return request

    def _token_array(self, ids: Any) -> np.ndarray:
        if hasattr(ids, "tolist"):
            ids = ids.tolist()
        if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Collection):
            checks.refuse("prompt_token_ids", "a list of integers", ids)
        limits = self._limits
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) >= limits.max_model_len:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, which leaves no room for output in "
                f"max_model_len={limits.max_model_len}; shorten it or raise max_model_len"
            )
        if len(ids) > self._cache_tokens:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, but the whole KV cache holds "
                f"{self._cache_tokens}; shorten it or give the cache more memory"
            )
        try:
            tokens = np.frombuffer(array.array("I", ids), np.uint32)
        except (TypeError, OverflowError):
            tokens = None
        if tokens is None or tokens.max() >= limits.vocab_size:
            for token in ids:
                checks.integer("an id in prompt_token_ids", token, 0, limits.vocab_size - 1)
            checks.refuse("prompt_token_ids", "a list of integers", ids)
        return tokens.view(np.int32)
