"""From what the caller passed to requests that are sure to run. Bad input stops here."""

import abc
import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from stepgraph.config import EngineConfig, checks
from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import RequestMetrics
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.modality import Modality
from stepgraph.runtime.engine.prompt import (
    Prompt,
    count_token_ids,
    parse_prompt,
    processor_options,
    token_array,
)
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.request import Request
from stepgraph.runtime.text.tokenizer import Tokenizer

Params = TypeVar("Params")


@dataclass(frozen=True)
class InputContext:
    """The parts of an engine that decide which requests it takes."""

    config: EngineConfig
    cache_config: KVCacheConfig
    num_blocks: int
    tokenizer: Tokenizer | None
    modality: Modality | None
    features: list[Feature]


class InputProcessor(abc.ABC, Generic[Params]):
    """Checks and tokenizes prompts, and numbers the requests. Each task has a subclass."""

    _truncation_side: str
    """Of a request that names none."""

    def __init__(self, context: InputContext) -> None:
        self._config = context.config
        self._limits = context.cache_config.limits
        self._max_cached_length = context.cache_config.max_len_for_blocks(context.num_blocks)
        self._tokenizer = context.tokenizer
        self._modality = context.modality
        self._features = context.features
        has_kv_cache = bool(context.cache_config.managers)
        self._caches_prefixes = self._config.enable_prefix_caching and has_kv_cache
        self._ids = itertools.count()

    def process(self, raw_requests: Sequence[RawRequest]) -> list[Request]:
        """All of them, or a `ValueError` that says which one is bad and why."""
        arrival_time = time.time()
        raw = None
        cleanup = contextlib.ExitStack()
        try:
            prompts = []
            started: dict[int, Any] = {}
            for raw in raw_requests:
                prompt = self._parse(raw)
                if self._modality and (prompt.media or prompt.processor_options):
                    self._modality.start_reading(prompt, started, cleanup)
                prompts.append(prompt)
            raw = None  # an error of the tokenizer is not the last prompt's
            self._tokenize(prompts, raw_requests)

            requests = []
            checked: dict[int, Params] = {}  # a call's prompts often share one object
            for raw, prompt in zip(raw_requests, prompts, strict=True):
                if id(raw.params) not in checked:
                    checked[id(raw.params)] = self._check_params(raw.params)
                requests.append(self._request(prompt, checked[id(raw.params)], raw, arrival_time))
        except ValueError as error:
            if raw is None or raw.position is None:
                raise
            raise ValueError(f"prompt {raw.position}: {error}") from None
        finally:
            cleanup.close()
        call_id = int(requests[0].id) if requests else 0
        for request in requests:
            request.call_id = call_id
        return requests

    @abc.abstractmethod
    def _check_text(self, tokenizer: Tokenizer, text: str, raw: RawRequest) -> None:
        """Refuse a text without tokenizing it, if it is empty or far too long."""

    @abc.abstractmethod
    def _encode(
        self, tokenizer: Tokenizer, texts: list[str], raw: RawRequest
    ) -> Sequence[Sequence[int]]:
        """All texts have the tokenizer options of `raw`. `Prompt.truncate` makes the exact cut."""

    @abc.abstractmethod
    def _check_params(self, given: Any) -> Params:
        """A checked copy, which the caller's later changes do not reach."""

    @abc.abstractmethod
    def _check_length(self, length: int, params: Params) -> None:
        """Refuse a prompt of so many tokens if it cannot run."""

    @abc.abstractmethod
    def _longest_prompt(self, params: Params) -> int:
        """The length that `truncate_prompt_tokens=-1` stands for."""

    @abc.abstractmethod
    def _add_sequences(self, request: Request, params: Params) -> None:
        """Give the request its parameters and its sequences."""

    def _require_room_in_cache(self, length: int, num_computed: int) -> None:
        if num_computed > self._max_cached_length:
            raise ValueError(
                f"the prompt has {length} tokens, but the whole KV cache holds "
                f"{self._max_cached_length}; shorten it or give the cache more memory"
            )

    def _check_tokenizer_options(self, raw: RawRequest) -> None:
        checks.flag("add_special_tokens", raw.add_special_tokens)
        if raw.truncate_prompt_tokens not in (None, -1):
            max_length = self._limits.max_model_len
            checks.integer("truncate_prompt_tokens", raw.truncate_prompt_tokens, 1, max_length)
        if raw.truncation_side is not None:
            checks.choice("truncation_side", raw.truncation_side, ("left", "right"))

    def _parse(self, raw: RawRequest) -> Prompt:
        self._check_tokenizer_options(raw)
        prompt = parse_prompt(raw.prompt, self._config, self._modality)
        if raw.mm_processor_kwargs is not None:
            of_call = processor_options(raw.mm_processor_kwargs, self._modality)
            prompt.processor_options = of_call | prompt.processor_options
        if prompt.token_ids is None:
            if self._tokenizer is None:
                raise ValueError("text prompts need a tokenizer, but skip_tokenizer_init is set")
            self._check_text(self._tokenizer, str(prompt.text), raw)
        return prompt

    def _tokenize(self, prompts: list[Prompt], raw_requests: Sequence[RawRequest]) -> None:
        """All texts with the same options in one call, which the tokenizer spreads over threads."""
        groups: dict[tuple[Any, ...], tuple[RawRequest, list[Prompt]]] = {}
        for raw, prompt in zip(raw_requests, prompts, strict=True):
            if prompt.token_ids is None:
                options = (raw.add_special_tokens, raw.truncate_prompt_tokens, raw.truncation_side)
                groups.setdefault(options, (raw, []))[1].append(prompt)
        for raw, pending in groups.values():
            assert self._tokenizer, "_parse has checked"
            encoded = self._encode(self._tokenizer, [str(prompt.text) for prompt in pending], raw)
            num_special = (0, 0)
            if raw.truncate_prompt_tokens:
                num_special = self._count_special_tokens(self._tokenizer, raw)
            for prompt, token_ids in zip(pending, encoded, strict=True):
                prompt.token_ids = token_ids
                prompt.num_special = num_special

    def _count_special_tokens(self, tokenizer: Tokenizer, raw: RawRequest) -> tuple[int, int]:
        """How many tokens `_encode` adds before a text, and how many after it."""
        whole = raw._replace(truncate_prompt_tokens=None)
        (wrapped,) = self._encode(tokenizer, ["a"], whole)
        (bare,) = self._encode(tokenizer, ["a"], whole._replace(add_special_tokens=False))
        num_added = len(wrapped) - len(bare)
        for first in range(num_added + 1):
            if list(wrapped[first : first + len(bare)]) == list(bare):
                return first, num_added - first
        return 0, 0

    def _request(
        self, prompt: Prompt, params: Params, raw: RawRequest, arrival_time: float
    ) -> Request:
        lora = self._check_lora(raw.lora)
        if length := raw.truncate_prompt_tokens:
            side = raw.truncation_side or self._truncation_side
            prompt.truncate(self._longest_prompt(params) if length == -1 else length, side)
        tokens, media = self._tokens_and_media(prompt, params)
        request = Request(
            id=str(next(self._ids)),
            prompt=prompt.text,
            prompt_token_ids=tokens,
            priority=checks.integer("priority", raw.priority, -(2**63), 2**63 - 1),
            metrics=RequestMetrics(arrival_time),
            has_cache_salt=bool(prompt.cache_salt),
            lora=lora,
            prompt_embeds=prompt.embeddings,
            media=media,
        )
        self._add_sequences(request, params)

        if self._caches_prefixes:
            request.salt = b"shared:" + prompt.cache_salt.encode()
        elif len(request.sequences) > 1:  # its own completions still share the prompt
            request.salt = b"own:" + request.id.encode()
        for feature in self._features:
            feature.check(request)
        return request

    def _tokens_and_media(self, prompt: Prompt, params: Params) -> tuple[np.ndarray, Any]:
        self._check_length(count_token_ids(prompt.token_ids), params)
        tokens = token_array(prompt.token_ids, self._limits.vocab_size)
        if self._modality is None:
            return tokens, None
        tokens, media = self._modality.attach(tokens, prompt.media)
        self._check_length(len(tokens), params)
        return tokens, media

    def _check_lora(self, given: Any) -> LoRARequest | None:
        if not isinstance(given, LoRARequest | None):
            expected = "a LoRARequest, or a list with one or None a prompt"
            checks.refuse("lora_request", expected, given)
        if given and not self._config.enable_lora:
            raise ValueError("lora_request needs LLM(enable_lora=True)")
        return given
