"""Turning the caller's prompts and `PoolingParams` into pooling requests."""

from collections import abc
from dataclasses import replace
from typing import Any

from stepgraph.config import checks
from stepgraph.models.loading.pooling_config import PoolingConfig
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.engine.input_processor import InputContext, InputProcessor
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.text.tokenizer import Tokenizer


class PoolingInputProcessor(InputProcessor[PoolingParams]):
    """Tokenizes as sentence-transformers does, and fills in the pooling config's defaults."""

    _truncation_side = "right"

    def __init__(self, context: InputContext, pooling: PoolingConfig, embedding_size: int) -> None:
        super().__init__(context)
        self._pooling = pooling
        self._embedding_size = embedding_size
        if self._tokenizer:
            self._tokenizer.serialize_encoding()
        self._lowercase_in_python = False
        if pooling.lower_case and self._tokenizer:
            backend = getattr(self._tokenizer.of_transformers(), "backend_tokenizer", None)
            if backend:
                _add_lowercase_normalizer(backend)
            else:
                self._lowercase_in_python = True

    def _check_text(self, tokenizer: Tokenizer, text: str, raw: RawRequest) -> None:
        """An empty text is allowed: as in sentence-transformers, it becomes the special tokens."""
        if not raw.truncate_prompt_tokens:
            tokenizer.check_length(text, self._limits.max_model_len)

    def _encode(
        self, tokenizer: Tokenizer, texts: list[str], raw: RawRequest
    ) -> abc.Sequence[abc.Sequence[int]]:
        texts = [self._pooling.prefix + text for text in texts]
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
        if not isinstance(given, PoolingParams):
            checks.refuse("pooling_params", "a PoolingParams, or a list of them", given)
        checks.integer("dimensions", given.dimensions or 1, 1, self._embedding_size)
        pooling = self._pooling
        dimensions = given.dimensions or pooling.truncate_dim
        if given.normalize is not None:
            return replace(given, dimensions=dimensions)
        if pooling.normalize_before_truncation and given.dimensions is None:
            return replace(given, dimensions=dimensions)  # `Pooler` normalizes the whole vector
        return replace(given, dimensions=dimensions, normalize=pooling.normalize)

    def _longest_prompt(self, params: PoolingParams) -> int:
        return self._limits.max_model_len

    def _add_sequences(self, request: Request, params: PoolingParams) -> None:
        request.pooling_params = params
        sequence = Sequence(
            request, 0, request.prompt_token_ids, max_length=len(request.prompt_token_ids)
        )
        if self._pooling.modes != ("lasttoken",):
            # The other modes need hidden states of earlier tokens, which a prefix cache hit skips.
            sequence.max_cached_tokens = 0
        request.sequences.append(sequence)

    def _check_length(self, length: int, params: PoolingParams) -> None:
        max_model_len = self._limits.max_model_len
        if length > max_model_len:
            raise ValueError(
                f"the prompt has {length} tokens, more than max_model_len={max_model_len}; "
                "shorten it, or pass truncate_prompt_tokens=-1"
            )
        self._require_room_in_cache(length, num_computed=length)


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
