"""Turning the caller's prompts and `PoolingParams` into pooling requests."""

import threading
from collections.abc import Sequence as Many
from dataclasses import replace
from typing import Any

from stepgraph.config import checks
from stepgraph.models.loading.pooling_config import PoolingConfig
from stepgraph.pooling_params import PoolingParams
from stepgraph.runtime.engine.input_processor import InputProcessor, Prompt
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.request import Request
from stepgraph.sampling_params import SamplingParams


class PoolingInputProcessor(InputProcessor):
    """Tokenizes as sentence-transformers does, and fills in the pooling config's defaults."""

    def __init__(self, pooling: PoolingConfig, embedding_size: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pooling = pooling
        self._embedding_size = embedding_size
        self._no_sampling = SamplingParams(max_tokens=1, seed=0, detokenize=False)
        self._tokenizer_lock = threading.Lock()  # a tokenizer keeps its truncation as state
        self._lowercase_in_python = False
        if pooling.lower_case and self._tokenizer:
            backend = getattr(self._tokenizer.wrapped, "backend_tokenizer", None)
            if backend:
                _add_lowercase_normalizer(backend)
            else:
                self._lowercase_in_python = True

    def _check_text(self, text: str, job: RawRequest) -> None:
        """An empty text is allowed: as in sentence-transformers, it becomes the special tokens."""
        if job.truncate:
            text = text[:1]
        super()._check_text(text or " ", job)

    def _encode(self, texts: list[str], jobs: Many[RawRequest]) -> Many[Many[int]]:
        assert self._tokenizer, "the texts have been checked"
        texts = [self._pooling.prefix + text for text in texts]
        if self._lowercase_in_python:
            texts = [text.lower() for text in texts]
        with self._tokenizer_lock:
            return self._tokenizer.encode_in_bulk(texts, jobs[0].truncate)

    def _snapshot(self, given: Any) -> PoolingParams:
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

    def _request(self, prompt: Prompt, params: Any, job: RawRequest, arrival: float) -> Request:
        if job.truncate and hasattr(prompt.ids, "__getitem__") and not isinstance(prompt.ids, dict):
            prompt.ids = prompt.ids[: job.truncate]
            if prompt.embeddings is not None:
                prompt.embeddings = prompt.embeddings[..., : job.truncate, :]
        request = super()._request(prompt, self._no_sampling, job, arrival)
        request.pooling = params
        return request

    def _check_room(self, length: int) -> None:
        max_model_len = self._limits.max_model_len
        if length > max_model_len:
            raise ValueError(
                f"the prompt has {length} tokens, more than max_model_len={max_model_len}; "
                "shorten it, or pass truncate_prompt_tokens=-1"
            )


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
