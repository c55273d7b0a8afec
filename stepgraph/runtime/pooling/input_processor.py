"""Turning the caller's prompts and `PoolingParams` into pooling requests."""

import array
from collections import abc
from typing import Any

import numpy as np

from stepgraph.config import checks
from stepgraph.models.layers.token_flags import SECOND_TYPE
from stepgraph.models.pooling import PoolingConfig
from stepgraph.pooling_params import TOKEN_TASKS, PoolingParams
from stepgraph.runtime.engine.input_processor import InputContext, InputProcessor
from stepgraph.runtime.engine.prompt import Prompt
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.pooling.late_interaction import LateInteractionTokens
from stepgraph.runtime.pooling.pairs import PairPrompt, PairTokenizer
from stepgraph.runtime.pooling.params import ParamsResolver, require_params
from stepgraph.runtime.pooling.pooler import Pooler, TokenSelection
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.text.tokenizer import Tokenizer, require_tokenizer

_LAST_TOKEN = ("lasttoken",)


class PoolingInputProcessor(InputProcessor[PoolingParams]):
    """Tokenizes texts and pairs as sentence-transformers does."""

    _truncation_side = "right"

    def __init__(
        self,
        context: InputContext,
        pooling: PoolingConfig,
        resolver: ParamsResolver,
        has_token_types: bool,
    ) -> None:
        super().__init__(context)
        self._pooling = pooling
        self._resolver = resolver
        self._has_token_types = has_token_types
        self._lowercase_in_python = False
        self._pairs: PairTokenizer | None = None
        self._late_interaction: LateInteractionTokens | None = None
        self._prompt_lengths: dict[str | None, int] = {}
        """By `prompt_name`, the first tokens that are not pooled."""
        if tokenizer := self._tokenizer:
            self._prepare_tokenizer(tokenizer)

    def _prepare_tokenizer(self, tokenizer: Tokenizer) -> None:
        pooling = self._pooling
        max_model_len = self._limits.max_model_len
        tokenizer.serialize_encoding()
        if pooling.lower_case:
            backend = getattr(tokenizer.of_transformers(), "backend_tokenizer", None)
            if backend:
                _add_lowercase_normalizer(backend)
            else:
                self._lowercase_in_python = True
        if pooling.labels:
            template = self._config.chat_template
            self._pairs = PairTokenizer(tokenizer, pooling, template, max_model_len)
        if settings := pooling.late_interaction:
            self._late_interaction = LateInteractionTokens(settings, tokenizer, max_model_len)
        if not pooling.pools_prompt:
            for name in (None, *pooling.prompts):
                self._prompt_lengths[name] = _count_prompt_tokens(self._prefix(name), tokenizer)

    def process(self, raw_requests: abc.Sequence[RawRequest]) -> list[Request]:
        if self._late_interaction:
            raw_requests = list(map(self._late_interaction.with_length_limit, raw_requests))
        return super().process(raw_requests)

    def _prefix(self, prompt_name: str | None) -> str:
        prompts = self._pooling.prompts
        name = self._pooling.default_prompt_name if prompt_name is None else prompt_name
        return "" if name is None else prompts[checks.choice("prompt_name", name, prompts)]

    def _parse(self, raw: RawRequest) -> Prompt:
        params = require_params(raw.params)
        prefix = self._prefix(params.prompt_name)
        if isinstance(raw.prompt, dict) and "text_pair" in raw.prompt:
            return self._parse_pair(raw, prefix)
        if params.extra_kwargs:
            raise ValueError(f"{next(iter(params.extra_kwargs))} is only for a classifier's pairs")
        prompt = super()._parse(raw)
        if prompt.token_ids is None:
            prompt.text = f"{prefix}{prompt.text}"
        elif prefix and params.prompt_name:
            raise ValueError("prompt_name needs a text, and this prompt is tokenized already")
        else:
            prompt.text = None  # only a prompt that is tokenized here keeps one
        return prompt

    def _parse_pair(self, raw: RawRequest, prefix: str) -> PairPrompt:
        tokenizer = require_tokenizer(self._tokenizer)
        if self._pairs is None:
            raise ValueError("only a classifier takes a text_pair; score compares two embeddings")
        self._check_tokenizer_options(raw)
        prompt = self._pairs.parse(raw.prompt, prefix, raw)
        self._check_text(tokenizer, str(prompt.text), raw)
        self._check_text(tokenizer, prompt.text_pair, raw)
        if self._lowercase_in_python:
            prompt.text = str(prompt.text).lower()
            prompt.text_pair = prompt.text_pair.lower()
        return prompt

    def _check_text(self, tokenizer: Tokenizer, text: str, raw: RawRequest) -> None:
        """An empty text is allowed: as in sentence-transformers, it becomes the special tokens."""
        if not raw.truncate_prompt_tokens:
            tokenizer.check_length(text, self._limits.max_model_len)

    def _tokenize(self, prompts: list[Prompt], raw_requests: abc.Sequence[RawRequest]) -> None:
        if self._pairs:
            groups: dict[tuple[Any, ...], tuple[RawRequest, list[PairPrompt]]] = {}
            for raw, prompt in zip(raw_requests, prompts, strict=True):
                if isinstance(prompt, PairPrompt):
                    key = (raw.add_special_tokens, raw.truncate_prompt_tokens, raw.truncation_side)
                    groups.setdefault(key, (raw, []))[1].append(prompt)
            for raw, pairs in groups.values():
                self._pairs.tokenize(pairs, raw)
        super()._tokenize(prompts, raw_requests)
        if self._modality is None:
            _convert_together([x for x in prompts if x.text is not None], self._limits.vocab_size)

    def _encode(
        self, tokenizer: Tokenizer, texts: list[str], raw: RawRequest
    ) -> abc.Sequence[abc.Sequence[int]]:
        if self._lowercase_in_python:
            texts = [text.lower() for text in texts]
        max_length = raw.truncate_prompt_tokens
        if max_length == -1:
            max_length = self._limits.max_model_len
        if max_length and raw.truncation_side:  # the tokenizer would cut at its own side
            texts = tokenizer.shortened(texts, max_length, raw.truncation_side)
            max_length = None
        if not raw.add_special_tokens:
            return tokenizer.encode(texts, False, max_length)
        return tokenizer.encode_batch_fast(texts, max_length)

    def _check_params(self, given: Any) -> PoolingParams:
        return self._resolver.resolve(given)

    def _longest_prompt(self, params: PoolingParams) -> int:
        return self._limits.max_model_len

    def _request(
        self, prompt: Prompt, params: PoolingParams, raw: RawRequest, arrival_time: float
    ) -> Request:
        request = super()._request(prompt, params, raw, arrival_time)
        if self._has_token_types and isinstance(prompt, PairPrompt) and prompt.type_ids:
            flags = np.frombuffer(prompt.type_ids, bool) * np.int32(SECOND_TYPE)
            request.sequences[0].tokens = request.prompt_token_ids | flags
        return request

    def _tokens_and_media(self, prompt: Prompt, params: PoolingParams) -> tuple[np.ndarray, Any]:
        tokens = prompt.token_ids
        if prompt.text is None or not isinstance(tokens, np.ndarray) or not len(tokens):
            return super()._tokens_and_media(prompt, params)
        self._check_length(len(tokens), params)  # `_convert_together` has checked its ids
        return tokens, None

    def _add_sequences(self, request: Request, params: PoolingParams) -> None:
        request.pooling_params = params
        is_token_task = params.task in TOKEN_TASKS
        pad_token_id = self._pooling.pad_token_id
        if pad_token_id is not None and not is_token_task and request.prompt_embeds is None:
            request.prompt_token_ids = _without_padding(request.prompt_token_ids, pad_token_id)
        tokens = request.prompt_token_ids
        if self._late_interaction:
            request.prompt_token_ids, tokens = self._late_interaction.expand(
                tokens, params.prompt_name
            )
            self._require_room_in_cache(len(tokens), num_computed=len(tokens))

        if is_token_task:
            request.feature_state[Pooler] = TokenSelection(is_kept=self._kept(request, params))
        elif self._prompt_lengths and request.prompt is not None:
            num_skipped = min(self._prompt_lengths[params.prompt_name], len(tokens) - 1)
            request.feature_state[Pooler] = TokenSelection(num_skipped)

        sequence = Sequence(request, 0, tokens, max_length=len(tokens))
        # A prefix cache hit skips the hidden states of earlier tokens.
        if is_token_task or params.skip_reading_prefix_cache or self._pooling.modes != _LAST_TOKEN:
            sequence.max_cached_tokens = 0
        request.sequences.append(sequence)

    def _kept(self, request: Request, params: PoolingParams) -> np.ndarray | None:
        if params.step_tag_id is not None:
            return request.prompt_token_ids == params.step_tag_id
        if self._late_interaction:
            return self._late_interaction.kept_tokens(request.prompt_token_ids, params.prompt_name)
        return None

    def _check_length(self, length: int, params: PoolingParams) -> None:
        max_model_len = self._limits.max_model_len
        if length > max_model_len:
            raise ValueError(
                f"the prompt has {length} tokens, more than max_model_len={max_model_len}; "
                "shorten it, or pass truncate_prompt_tokens=-1"
            )
        self._require_room_in_cache(length, num_computed=length)


def _convert_together(prompts: list[Prompt], vocab_size: int) -> None:
    """Make the tokenizer's ids views of one int32 array, if all are in the model's vocabulary."""
    joined = array.array("I")
    for prompt in prompts:
        joined.extend(prompt.token_ids)
    tokens = np.array(joined, np.int32)
    if tokens.max(initial=0) >= vocab_size:
        return
    start = 0
    for prompt in prompts:
        end = start + len(prompt.token_ids)
        prompt.token_ids = tokens[start:end]
        start = end


def _count_prompt_tokens(prefix: str, tokenizer: Tokenizer) -> int:
    """With the special tokens before it, as sentence-transformers counts them."""
    if not prefix:
        return 0
    (token_ids,) = tokenizer.encode([prefix], True)
    return len(token_ids) - any(token in tokenizer.special_tokens for token in token_ids[-1:])


def _without_padding(token_ids: np.ndarray, pad_token_id: int) -> np.ndarray:
    """Without the padding at its end, but with at least one token."""
    (others,) = np.nonzero(token_ids != pad_token_id)
    return token_ids[: others[-1] + 1 if len(others) else 1]


def _add_lowercase_normalizer(backend: Any) -> None:
    """Unlike `str.lower`, a normalizer leaves special tokens such as [SEP] whole."""
    from tokenizers import normalizers  # an engine without a tokenizer does not pay this import

    current = backend.normalizer
    if isinstance(current, normalizers.Sequence):
        steps = list(backend.normalizer)
    else:
        steps = [] if current is None else [current]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
