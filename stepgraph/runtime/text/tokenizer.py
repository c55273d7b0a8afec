"""A Hugging Face tokenizer, and the few things that the engine asks of it."""

import array
import contextlib
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepgraph.compile.cache import CompileCache
from stepgraph.config import EngineConfig
from stepgraph.runtime.text.cached_tokenizer import CachedTokenizer
from stepgraph.runtime.text.chat.templates import choose_built_in_template
from stepgraph.runtime.text.detokenizer import REPLACEMENT, text_after
from stepgraph.runtime.text.tokenizer_cache import load_through_cache
from stepgraph.runtime.text.tokenizer_loading import load_tokenizer

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_UNPRINTABLE_BYTES = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))
"""By the code point that byte-level BPE writes for each. Other bytes are written as in Latin-1."""

_CHUNK = 2**16
"""The characters of a long text that are tokenized at a time, to count its tokens."""
_OVERLAP = 2**10
_CHUNK_ERROR = 8
"""Tokens that a chunk may count too many, where it starts inside a run such as digits."""
_CUT_ERROR = 256
"""Tokens that may change when a text is cut: WordPiece takes words of up to 100 characters."""
_USUAL_CHARACTERS_PER_TOKEN = 6
_MAX_CHARACTERS_PER_TOKEN = 256
_MAX_CHARACTERS = 2**24
"""The larger of these two limits bounds a text that is nearly all dropped, such as spaces."""
_MAX_REMEMBERED_CHARACTERS = 1024


class Tokenizer:
    """Wraps a tokenizer of transformers, and owns the tables derived from its vocabulary."""

    def __init__(self, wrapped: Any) -> None:
        self._wrap(wrapped)
        self._encoding_lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._tokens_by_character: dict[str, np.ndarray] = {}

    def _wrap(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        """A `CachedTokenizer` has only part of transformers' interface."""
        self._size = len(wrapped)
        backend = getattr(wrapped, "backend_tokenizer", None)
        self._decode: Callable[..., str] = backend.decode if backend else self._decode_in_python
        self._skips_unknown_ids = backend is not None
        if backend:  # else the first calls would clear what tokenizer.json sets, perhaps at once
            backend.no_truncation()
            backend.no_padding()

    def serialize_encoding(self) -> None:
        """Call this before any thread passes `max_tokens`: the backend keeps it as state.

        Until then threads encode in parallel, so a long prompt holds up no other.
        """
        self._encoding_lock = threading.RLock()

    @classmethod
    def load(
        cls,
        config: EngineConfig,
        cache: CompileCache | None = None,
        architecture: str | None = None,
    ) -> "Tokenizer":
        """The model's `architecture` may have a built-in chat template."""
        name = os.path.expanduser(config.tokenizer or config.model)
        revision = config.tokenizer_revision or None
        if revision is None and not config.tokenizer:
            revision = config.revision
        source = (name, revision, config.trust_remote_code, config.hub_access)
        loaded = load_through_cache(cache.tokenizers, *source) if cache else load_tokenizer(*source)
        has_template = bool(loaded.chat_template)
        if template := choose_built_in_template(config.tokenizer_mode, architecture, has_template):
            loaded.chat_template = template
        return cls(loaded)

    @classmethod
    def of_remote_engine(cls, config: EngineConfig, architecture: str | None) -> "Tokenizer | None":
        """A copy of the tokenizer that an engine in another process has, if it has one."""
        if config.skip_tokenizer_init:
            return None
        cache = CompileCache(config.compilation_config.cache_dir)
        return cls.load(config, cache if cache.open() else None, architecture)

    def of_transformers(self) -> Any:
        """transformers' own object. The engine then uses it, so changes to it take effect."""
        if isinstance(self.wrapped, CachedTokenizer):
            self.wrapped.original.chat_template = self.wrapped.chat_template  # it may be built in
            self._wrap(self.wrapped.original)
        return self.wrapped

    def apply_chat_template(self, messages: list[Any], **options: Any) -> str:
        return self.wrapped.apply_chat_template(messages, tokenize=False, **options)

    def check_length(self, text: str, max_model_len: int) -> None:
        """Refuse a text that is far too long, without tokenizing all of it.

        Tokenizing takes up to hundreds of bytes for each character. The exact check comes later.
        """
        if len(text) <= _CHUNK or len(text) <= max_model_len * _USUAL_CHARACTERS_PER_TOKEN:
            return
        if self._characters_exceeding(text, max_model_len, _CHUNK) is not None:
            raise ValueError(
                f"the prompt has {len(text)} characters, far more than "
                f"max_model_len={max_model_len} tokens can hold. This model's maximum context "
                f"length is {max_model_len} tokens: shorten the prompt or raise max_model_len"
            )

    def encode(
        self, texts: list[str], add_special_tokens: bool, max_tokens: int | None = None
    ) -> list[list[int]]:
        """Texts past `max_tokens` tokens are truncated, and keep their special tokens."""
        if max_tokens:
            texts = self.shortened(texts, max_tokens)
        return self._call(texts, add_special_tokens, max_tokens)["input_ids"]

    def _call(
        self,
        texts: list[str] | list[tuple[str, str]],
        add_special_tokens: bool,
        max_tokens: int | None,
        with_type_ids: bool = False,
    ) -> Mapping[str, list[list[int]]]:
        options: dict[str, Any] = {
            "return_attention_mask": False,
            "return_token_type_ids": with_type_ids,
            "verbose": False,
        }
        if max_tokens:
            options |= {"truncation": True, "max_length": max_tokens}
        with self._encoding_lock:
            return self.wrapped(texts, add_special_tokens=add_special_tokens, **options)

    def encode_as_text(self, texts: list[str]) -> list[list[int]]:
        """Without any added token, even where a text spells one. It needs a Rust backend."""
        return [each.ids for each in self._without_added_tokens.encode_batch_fast(texts)]

    @functools.cached_property
    def _without_added_tokens(self) -> Any:
        backend = self.wrapped.backend_tokenizer
        plain = type(backend)(backend.model)
        plain.normalizer = backend.normalizer
        plain.pre_tokenizer = backend.pre_tokenizer
        return plain

    def encode_batch_fast(
        self, texts: list[str], max_tokens: int | None
    ) -> Sequence[Sequence[int]]:
        """With special tokens. It skips the offsets and strings that transformers always builds."""
        if max_tokens:
            texts = self.shortened(texts, max_tokens)
        with self._encoding_lock:
            # This call also sets the backend's truncation.
            (first,) = self.encode(texts[:1], True, max_tokens)
            if backend := getattr(self.wrapped, "backend_tokenizer", None):
                encoded = [array.array("I", each.ids) for each in backend.encode_batch_fast(texts)]
                if encoded[0].tolist() == first:  # they differ if the class adds tokens itself
                    return encoded
        return self.encode(texts, True, max_tokens)

    def encode_pairs(
        self,
        pairs: list[tuple[str, str]],
        add_special_tokens: bool,
        max_tokens: int | None,
        side: str | None,
    ) -> list[tuple[Sequence[int], bytes | None]]:
        """Each pair's ids, and its token type ids if the tokenizer's model takes them.

        Truncation cuts the longer text first, at `side` or else at the tokenizer's own.
        """
        has_types = "token_type_ids" in self.wrapped.model_input_names
        if max_tokens:
            (shortest,) = self._call([("a", "a")], add_special_tokens, None)["input_ids"]
            if max_tokens < len(shortest):
                raise ValueError(
                    f"truncating to {max_tokens} tokens leaves no room for a pair's texts"
                )
            texts = self.shortened([text for pair in pairs for text in pair], max_tokens, side)
            pairs = list(zip(texts[0::2], texts[1::2], strict=True))
        with self._encoding_lock, self._truncating_at(side):
            # This call also sets the backend's truncation.
            (first,) = self._call(pairs[:1], add_special_tokens, max_tokens)["input_ids"]
            if backend := getattr(self.wrapped, "backend_tokenizer", None):
                encoded = backend.encode_batch_fast(pairs, add_special_tokens=add_special_tokens)
                if encoded[0].ids == first:
                    return [
                        (array.array("I", x.ids), bytes(x.type_ids) if has_types else None)
                        for x in encoded
                    ]
            fields = self._call(pairs, add_special_tokens, max_tokens, has_types)
        type_ids = map(bytes, fields["token_type_ids"]) if has_types else [None] * len(pairs)
        return list(zip(fields["input_ids"], type_ids, strict=True))

    @contextlib.contextmanager
    def _truncating_at(self, side: str | None) -> Iterator[None]:
        own_side = self.wrapped.truncation_side
        self.wrapped.truncation_side = side or own_side
        try:
            yield
        finally:
            self.wrapped.truncation_side = own_side

    def truncate_texts(self, texts: list[str], max_tokens: list[int], side: str) -> list[str]:
        """Cut each text between two of its tokens. One that has too many always gets shorter."""
        backend = getattr(self.wrapped, "backend_tokenizer", None)
        if backend is None:
            raise ValueError("cutting a text by its tokens needs a fast tokenizer (tokenizer.json)")
        with self._encoding_lock:
            if backend.truncation:
                backend.no_truncation()
            encoded = backend.encode_batch(texts, add_special_tokens=False)
        return [
            text if len(encoding) <= count else _truncated(text, encoding.offsets, count, side)
            for text, encoding, count in zip(texts, encoded, max_tokens, strict=True)
        ]

    def token_id(self, token: str) -> int | None:
        """None if the vocabulary has no such entry."""
        (token_id,) = self.wrapped.convert_tokens_to_ids([token])
        is_unknown = token_id == self.wrapped.unk_token_id
        return None if is_unknown and self.added_tokens.get(token_id) != token else token_id

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        """Models pad their vocabulary, so an id may have no text."""
        if not self._skips_unknown_ids:
            ids = [token for token in ids if token < self._size]
        text = self._decode(ids, skip_special_tokens=skip_special_tokens)
        if REPLACEMENT in text and self._byte_tokens:
            ids = self._with_valid_bytes(self.with_text(ids, skip_special_tokens))
            text = self._decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def _decode_in_python(self, ids: list[int], skip_special_tokens: bool) -> str:
        # Cleaning up spaces would change text that has already been streamed.
        return self.wrapped.decode(
            ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def with_text(self, ids: list[int], skip_special_tokens: bool) -> list[int]:
        """Those of `ids` that `decode` does not skip."""
        skipped = self.special_tokens if skip_special_tokens else ()
        return [token for token in ids if token < self._size and token not in skipped]

    def continuations(self, before: list[int], ids: list[int]) -> list[str]:
        """The text that each of `ids` would add after `before`, in whole characters."""
        settled = self.decode(before, False)
        texts = (self.decode([*before, token], False).rstrip(REPLACEMENT) for token in ids)
        return [text_after(settled, text) for text in texts]

    def tokens_that_may_write(self, character: str) -> np.ndarray:
        """A superset of the tokens whose text can contain `character`. A first call is slow."""
        tokens = self._tokens_by_character.get(character)
        if tokens is None:
            if len(self._tokens_by_character) >= _MAX_REMEMBERED_CHARACTERS:
                self._tokens_by_character.clear()
            tokens = self._find_writers(character)
            self._tokens_by_character[character] = tokens
        return tokens

    def _find_writers(self, character: str) -> np.ndarray:
        if character == " ":  # decoders add and drop spaces by context
            return np.arange(self._size)
        other = character if character.isascii() else REPLACEMENT
        return np.flatnonzero([character in text or other in text for text in self._texts])

    @functools.cached_property
    def _texts(self) -> list[str]:
        if backend := getattr(self.wrapped, "backend_tokenizer", None):
            # One call, which releases the GIL to a thread that is running steps.
            tokens = [[token] for token in range(self._size)]
            return backend.decode_batch(tokens, skip_special_tokens=False)
        return [self.decode([token], False) for token in range(self._size)]

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        return {token: added.content for token, added in self.wrapped.added_tokens_decoder.items()}

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added_tokens = self.wrapped.added_tokens_decoder
        return {token: added.content for token, added in added_tokens.items() if added.special}

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """The special tokens that any of `texts` spells out."""
        return {
            token: self.special_tokens[token]
            for text in texts
            for first in self._special_tokens_by_first_character.keys() & set(text)
            for token in self._special_tokens_by_first_character[first]
            if self.special_tokens[token] in text
        }

    @functools.cached_property
    def _special_tokens_by_first_character(self) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for token, content in self.special_tokens.items():
            groups.setdefault(content[:1], []).append(token)
        return groups

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """From token id to byte, if the tokenizer has byte fallback."""
        names = [f"<0x{byte:02X}>" for byte in range(256)]
        ids = self.wrapped.convert_tokens_to_ids(names)
        missing = (None, self.wrapped.unk_token_id)
        tokens = {token: byte for byte, token in enumerate(ids) if token not in missing}
        return tokens if set(REPLACEMENT.encode()) <= set(tokens.values()) else {}

    def _with_valid_bytes(self, ids: list[int]) -> list[int]:
        """Spell U+FFFD in place of each byte token that is no part of a character.

        Given one such byte, the byte fallback decoder replaces all the bytes around it too.
        """
        token_of_byte = {byte: token for token, byte in self._byte_tokens.items()}
        valid: list[int] = []
        for is_byte, run in itertools.groupby(ids, self._byte_tokens.__contains__):
            if is_byte:
                run_bytes = bytes([self._byte_tokens[token] for token in run])
                escaped = run_bytes.decode(errors="surrogateescape")
                replaced = _ESCAPED_BYTE.sub(REPLACEMENT, escaped)
                valid += [token_of_byte[byte] for byte in replaced.encode()]
            else:
                valid += run
        return valid

    def shortened(self, texts: list[str], max_tokens: int, side: str | None = None) -> list[str]:
        """Cut off the bulk of what truncation to `max_tokens` tokens would discard."""
        if max(map(len, texts), default=0) <= _CHUNK:
            return texts
        from_end = (side or self.wrapped.truncation_side) == "left"
        chunk = min(_CHUNK, (max_tokens + _CUT_ERROR) * _USUAL_CHARACTERS_PER_TOKEN)
        shortened = []
        for text in texts:
            if len(text) > _CHUNK:
                kept = self._characters_exceeding(text, max_tokens, chunk, from_end) or len(text)
                text = text[-kept:] if from_end else text[:kept]
            shortened.append(text)
        return shortened

    def _characters_exceeding(
        self, text: str, tokens: int, chunk: int, from_end: bool = False
    ) -> int | None:
        """A number of characters at one end of `text` that surely make more than `tokens` tokens.

        None if the whole text may fit. The text is tokenized `chunk` characters at a time.
        """
        starts = range(0, len(text), chunk)
        max_characters = max(_MAX_CHARACTERS, tokens * _MAX_CHARACTERS_PER_TOKEN)
        # A cut can also break an added token into its bytes.
        longest_added = max((len(each.encode()) for each in self.added_tokens.values()), default=0)
        counted = 0
        if from_end:
            starts = starts[::-1]
        for start in starts:
            # Counting what a chunk adds to the text before it cancels the effect of the cuts.
            before = text[max(0, start - _OVERLAP) : start]
            without, joined = self.encode([before, before + text[start : start + chunk]], False)
            counted += len(joined) - len(without) - _CHUNK_ERROR
            characters = len(text) - start if from_end else start + chunk
            if counted > tokens + _CUT_ERROR + longest_added:
                return characters
            if min(characters, len(text)) > max_characters:
                raise ValueError(
                    f"the prompt has {len(text)} characters; the limit is {max_characters}"
                )
        return None


def _truncated(text: str, offsets: list[tuple[int, int]], count: int, side: str) -> str:
    """`offsets` are each token's characters. Several tokens may share one."""
    if not count:
        return ""
    if side == "left":
        return text[max(offsets[-count - 1][1], 1) :]
    return text[: min(offsets[count - 1][1], offsets[count][0], len(text) - 1)]


def byte_level_bytes(spelling: str) -> bytes:
    """The bytes that an entry of a byte-level BPE vocabulary stands for."""
    return spelling.translate(_UNPRINTABLE_BYTES).encode("latin-1", errors="replace")


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise ValueError("there is no tokenizer, because skip_tokenizer_init is set")
    return tokenizer
