"""A Hugging Face tokenizer, and the few things that the engine asks of it."""

import array
import functools
import itertools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

from stepgraph.config import EngineConfig

REPLACEMENT = "\ufffd"
CONTEXT_TOKENS = 6
"""A token's text depends on those before it: a character has up to four bytes, a word a space."""


class Tokenizer:
    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        self._size = len(wrapped)
        backend = getattr(wrapped, "backend_tokenizer", None)
        # Cleaning up spaces would change text that has already been streamed.
        slow = functools.partial(wrapped.decode, clean_up_tokenization_spaces=False)
        self._decode: Callable[..., str] = backend.decode if backend else slow
        self._knows_every_id = backend is not None  # it skips ids that it lacks

    @classmethod
    def load(cls, config: EngineConfig) -> "Tokenizer":
        from transformers import AutoTokenizer  # takes seconds, so only when text is needed

        name = os.path.expanduser(config.tokenizer or config.model)
        revision = config.tokenizer_revision or (None if config.tokenizer else config.revision)
        advice = "pass tokenizer=..., or skip_tokenizer_init=True and prompts of token ids"
        try:
            wrapped = AutoTokenizer.from_pretrained(
                name,
                revision=revision,
                trust_remote_code=config.trust_remote_code,
                use_fast=config.tokenizer_mode != "slow",
            )
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ValueError(
                f"cannot load a tokenizer from {name!r} ({error}); {advice}"
            ) from error
        if len(wrapped) <= len(wrapped.added_tokens_decoder) + 1:  # what no files at all give
            raise ValueError(f"{name!r} has no tokenizer files; {advice}")
        return cls(wrapped)

    def encode(
        self, texts: list[str], add_special_tokens: bool, most: int | None = None
    ) -> list[list[int]]:
        """Texts past `most` tokens are truncated, and keep their special tokens."""
        options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        options |= {"truncation": True, "max_length": most} if most else {}  # type: ignore[dict-item]
        return self.wrapped(texts, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def encode_in_bulk(self, texts: list[str], most: int | None) -> Sequence[Sequence[int]]:
        """With special tokens. It skips the offsets and strings that transformers always builds."""
        (first,) = self.encode(texts[:1], True, most)  # which also sets the backend's truncation
        if backend := getattr(self.wrapped, "backend_tokenizer", None):
            encoded = [array.array("I", x.ids) for x in backend.encode_batch_fast(texts)]
            if encoded[0].tolist() == first:  # or the class adds something of its own
                return encoded
        return self.encode(texts, True, most)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        """Models pad their vocabulary, so an id may have no text."""
        if not self._knows_every_id:
            ids = [token for token in ids if token < self._size]
        return self._decode(ids, skip_special_tokens=skip_special_tokens)

    def continuations(self, before: list[int], ids: list[int]) -> list[str]:
        """The text that each of `ids` would add after `before`, in whole characters."""
        settled = self.decode(before, False).rstrip(REPLACEMENT)
        texts = (self.decode([*before, token], False).rstrip(REPLACEMENT) for token in ids)
        return [text_after(settled, text) for text in texts]

    def tokens_that_may_write(self, character: str) -> list[int]:
        if character == " ":  # decoders add and drop spaces by context
            return list(range(self._size))
        signs = {character} if character.isascii() else {character, REPLACEMENT}
        return [token for token, text in enumerate(self._texts) if not signs.isdisjoint(text)]

    @functools.cached_property
    def _texts(self) -> list[str]:
        return [self.decode([token], False) for token in range(self._size)]

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        return {token: added.content for token, added in self.wrapped.added_tokens_decoder.items()}


def text_after(start: str, text: str) -> str:
    if text.startswith(start):
        return text[len(start) :]
    shared = itertools.takewhile(bool, map(operator.eq, start, text))
    return text[sum(shared) :]
