"""From what the caller passed to requests that are sure to run. Bad input stops here."""

import array
import itertools
import time
from collections.abc import Collection, Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from stepgraph.config import EngineConfig, checks
from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import RequestMetrics
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.multimodal.modality import Modality
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.text.detokenizer import Detokenizer
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import SamplingParams

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "prompt_embeds", "multi_modal_data")
_TOKEN_FIELDS = ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids")


@dataclass
class Prompt:
    text: str | None
    ids: Any
    salt: str
    embeddings: Any
    media: list[Any]


class InputProcessor:
    def __init__(
        self,
        limits: Limits,
        num_blocks: int,
        tokenizer: Tokenizer | None,
        features: list[Feature],
        config: EngineConfig,
        modality: Modality | None,
    ) -> None:
        self._limits, self._tokenizer, self._features = limits, tokenizer, features
        self._config, self._modality = config, modality
        self._cache_tokens = limits.longest_in(num_blocks)
        self._caches_prefixes = config.enable_prefix_caching and limits.keeps_keys
        self._ids = itertools.count()

    def requests(self, jobs: Many[RawRequest]) -> list[Request]:
        """All of them, or a `ValueError` that says which one is bad and why."""
        arrival, job = time.time(), None
        try:
            parsed = []
            for job in jobs:
                parsed.append(self._parse(job))
            if texts := [prompt for prompt in parsed if prompt.ids is None]:
                encoded = self._encode([str(x.text) for x in texts], jobs)
                for prompt, ids in zip(texts, encoded, strict=True):
                    prompt.ids = ids
            snapshots: dict[int, Any] = {}
            requests = []
            for job, prompt in zip(jobs, parsed, strict=True):
                if id(job.params) not in snapshots:
                    snapshots[id(job.params)] = self._snapshot(job.params)
                requests.append(self._request(prompt, snapshots[id(job.params)], job, arrival))
        except ValueError as error:
            if job is None or job.number is None:
                raise
            raise ValueError(f"prompt {job.number}: {error}") from None
        return requests

    def _parse(self, job: RawRequest) -> Prompt:
        prompt = {"prompt": job.prompt} if isinstance(job.prompt, str) else job.prompt
        if not isinstance(prompt, Mapping):
            checks.refuse("a prompt", "a string or a dict with 'prompt_token_ids'", prompt)
        if self._modality:
            prompt = self._modality.unwrap(prompt)
        for key in prompt.keys() - set(_PROMPT_KEYS):
            if not isinstance(prompt[key], dict | None) or prompt[key]:
                known = checks.nearest(key, _PROMPT_KEYS)
                raise ValueError(f"the prompt key {key!r} is not supported; {known}")
        text, ids, salt, embeddings, media = map(prompt.get, _PROMPT_KEYS)
        if embeddings is not None:
            ids = self._placeholders(embeddings, ids)
        if text is not None:
            checks.text("the prompt", text)
        if ids is None:
            if text is None:
                raise ValueError("a prompt needs 'prompt' or 'prompt_token_ids'")
            self._check_text(text, job)
        salt = "" if salt is None else checks.text("cache_salt", salt)
        return Prompt(text, ids, salt, embeddings, [] if media is None else self._items(media))

    def _check_text(self, text: str, job: RawRequest) -> None:
        if not text:
            raise ValueError("the prompt is empty")
        if self._tokenizer is None:
            raise ValueError("text prompts need a tokenizer, but skip_tokenizer_init is set")
        self._tokenizer.check_length(text, self._limits.max_model_len)

    def _items(self, media: Any) -> list[Any]:
        """Those of `multi_modal_data` that the model takes, which must be all of them."""
        own, items = self._modality.name if self._modality else None, list[Any]()
        for name, given in checks.mapping("multi_modal_data", media).items():
            if name != own:
                takes = repr(own) if own else "only text"
                raise ValueError(f"multi_modal_data has {name!r}, and this model takes {takes}")
            # A list with a number in it is samples, or those and their rate.
            several = isinstance(given, list) and not (given and isinstance(given[-1], Real))
            items = given if several else [] if given is None else [given]
            most = (self._config.limit_mm_per_prompt or {}).get(name, len(items))
            if len(items) > most:
                raise ValueError(f"it has {len(items)} of {name!r}; limit_mm_per_prompt is {most}")
        return items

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

    def _encode(self, texts: list[str], jobs: Many[RawRequest]) -> Many[Many[int]]:
        assert self._tokenizer, "the texts have been checked"
        allowed = self._modality is None or self._modality.special_tokens
        return self._tokenizer.encode(texts, allowed and all(x.special_tokens for x in jobs))

    def _snapshot(self, given: Any) -> Any:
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
        self, prompt: Prompt, params: SamplingParams, job: RawRequest, arrival: float
    ) -> Request:
        is_scoring = params.max_tokens == 0
        lora = self._lora(job.lora)
        tokens = self._token_array(prompt.ids, is_scoring)
        media = None
        if self._modality:
            tokens, media = self._modality.attach(tokens, prompt.media)
            self._check_length(len(tokens), is_scoring)
        request_id = str(next(self._ids))
        salt: bytes | None = b"shared:" + prompt.salt.encode()
        if not self._caches_prefixes:  # its own completions still share the prompt
            salt = b"own:" + request_id.encode() if params.n > 1 else None
        priority = checks.integer("priority", job.priority, -(2**63), 2**63 - 1)
        request = Request(
            request_id,
            prompt.text,
            tokens,
            params,
            priority,
            salt,
            RequestMetrics(arrival),
            has_cache_salt=bool(prompt.salt),
            lora=lora,
            embeddings=prompt.embeddings,
            media=media,
        )

        if is_scoring:  # one sequence stands for all of its empty completions
            request.sequences.append(Sequence(request, 0, tokens, len(tokens), is_scoring=True))
        else:
            self._add_sequences(request)
        for feature in self._features:
            feature.check(request)
        return request

    def _add_sequences(self, request: Request) -> None:
        params = request.params
        tokens = request.prompt_ids
        longest = min(self._limits.max_model_len, self._cache_tokens + 1)  # the last is not cached
        limit = min(longest, len(tokens) + (params.max_tokens or longest))
        for index in range(params.n):
            sequence = Sequence(request, index, tokens, limit)
            sequence.seed = ((params.seed or 0) + index) % 2**64
            if self._tokenizer and params.detokenize:
                sequence.text = Detokenizer(self._tokenizer, params, len(tokens))
            request.sequences.append(sequence)

    def _token_array(self, ids: Any, is_scoring: bool) -> np.ndarray:
        is_list = isinstance(ids, Collection) or hasattr(ids, "tolist")  # as Arrow's arrays have
        if isinstance(ids, str | bytes | Mapping) or not is_list:
            checks.refuse("prompt_token_ids", "a list of integers", ids)
        limits = self._limits
        self._check_length(checks.length("prompt_token_ids", ids), is_scoring)
        if getattr(ids, "ndim", 1) != 1:
            checks.refuse("prompt_token_ids", "a list of integers", ids)
        if hasattr(ids, "tolist") and not isinstance(ids, array.array):
            ids = ids.tolist()
        try:
            tokens = np.frombuffer(array.array("I", ids), np.uint32)
        except (TypeError, OverflowError):
            tokens = None
        if tokens is None or tokens.max() >= limits.vocab_size:
            for token in ids:
                checks.integer("an id in prompt_token_ids", token, 0, limits.vocab_size - 1)
            checks.refuse("prompt_token_ids", "a list of integers", ids)
        return tokens.view(np.int32)

    def _check_length(self, length: int, is_scoring: bool) -> None:
        if not length:
            raise ValueError("the prompt is empty")
        num_inputs = length - 1 if is_scoring else length  # the last is scored, and never read
        if not is_scoring:
            self._check_room(length)
        elif num_inputs > self._limits.max_model_len:
            raise ValueError(
                f"the prompt has {length} tokens, and max_model_len={self._limits.max_model_len} "
                f"scores at most {self._limits.max_model_len + 1}; shorten it or raise "
                "max_model_len"
            )
        if num_inputs > self._cache_tokens:
            raise ValueError(
                f"the prompt has {length} tokens, but the whole KV cache holds "
                f"{self._cache_tokens}; shorten it or give the cache more memory"
            )

    def _check_room(self, length: int) -> None:
        if length >= (longest := self._limits.max_model_len):
            raise ValueError(
                f"the prompt has {length} tokens, which leaves no room for output in "
                f"max_model_len={longest}; shorten it or raise max_model_len"
            )
