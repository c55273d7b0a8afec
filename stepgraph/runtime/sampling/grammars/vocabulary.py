"""llguidance's view of a tokenizer."""

import copy
import functools
import re
from typing import Any

import numpy as np

from stepgraph.kernels.host_math import cdiv
from stepgraph.runtime.sampling.bitmask import token_bitmask
from stepgraph.runtime.text.tokenizer import Tokenizer

_TOKEN_IDS = re.compile(r"<\[([0-9,-]+)\]>")


class Vocabulary:
    """Owns llguidance's token trie, which is built when a request first needs it.

    Masks cover the ids of both the model and the tokenizer, since either may have more.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._source = tokenizer
        self._size = max(vocab_size, len(tokenizer.wrapped))
        self.mask_words = cdiv(self._size, 32)
        self.eos_ids = sorted(x for x in eos_ids if x < min(vocab_size, len(tokenizer.wrapped)))
        self._thinking_masks: dict[tuple[bytes, bytes], np.ndarray] = {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        import llguidance

        if not self.eos_ids:
            raise ValueError("structured_outputs needs an EOS token, and this model names none")
        try:
            serialized = self._backend().to_str()
            return llguidance.LLTokenizer(serialized, n_vocab=self._size, eos_token=self.eos_ids)
        except ValueError as error:
            cause = str(error)[:200]
            raise ValueError(f"structured_outputs cannot use this tokenizer: {cause}") from None

    def is_special(self, token: int) -> bool:
        return bool(self.tokenizer.is_special_token(token))

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        """The tokens that text in a grammar does not match, such as <think>, by their spelling."""
        added = {text: token for token, text in self._source.added_tokens.items()}
        return {text: token for text, token in added.items() if text and self.is_special(token)}

    def split_at_special_tokens(self, text: str) -> list[str | int]:
        """The ids of the special tokens that `text` spells, and the text between them."""
        parts = self._special_pattern.split(text)
        return [self.special_ids[x] if index % 2 else x for index, x in enumerate(parts) if x]

    def prefix_of_whole_tokens(self, text: str, length: int) -> str:
        """`text[:length]`, and the rest of any special token that it ends inside."""
        for match in self._special_pattern.finditer(text):
            if match.start() < length < match.end():
                return text[: match.end()]
        return text[:length]

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def tokenize_bytes(self, text: bytes) -> list[int]:
        """Some tokens whose bytes are `text`."""
        return list(self.tokenizer.tokenize_bytes(text))

    def token_set(self, source: str, negated: bool) -> str:
        """The Lark for GBNF's `<name>` or `<[ids]>`, or for any token but those and EOS."""
        if listed := _TOKEN_IDS.fullmatch(source):
            ids = listed[1]
        else:
            token = self._source.wrapped.backend_tokenizer.token_to_id(source)
            if token is None:
                raise ValueError(f"{source} is not a token of this tokenizer")
            ids = str(token)
        return f"<[^{ids},{','.join(map(str, self.eos_ids))}]>" if negated else f"<[{ids}]>"

    def thinking_mask(self, end_marker: str, tokens: np.ndarray) -> np.ndarray:
        """What may follow `tokens` while a grammar waits for `end_marker`.

        That is anything but EOS, and tokens that would complete the marker and go on past it.
        """
        marker = end_marker.encode()
        tail = self.tokenizer.decode_bytes(tokens[-len(marker) :].tolist())
        num_written = max(n for n in range(len(marker)) if tail.endswith(marker[:n]))
        written = marker[:num_written]  # the start of the marker that `tokens` end with
        key = (marker, written)
        if key not in self._thinking_masks:
            allowed = np.array([marker not in written + token[:-1] for token in self._token_bytes])
            allowed[self.eos_ids] = False
            self._thinking_masks[key] = token_bitmask(np.flatnonzero(allowed), self._size)
        return self._thinking_masks[key]

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        return [self.tokenizer.decode_bytes([token]) for token in range(self._size)]

    def _backend(self) -> Any:
        from tokenizers import decoders

        backend = getattr(self._source.wrapped, "backend_tokenizer", None)
        if backend is None:
            raise ValueError("it is not built on the tokenizers library")
        backend = copy.copy(backend)
        backend.no_padding()
        backend.no_truncation()
        # Or llguidance would allow an EOS id as text, in the middle of a value.
        ordinary = [x for x in self.eos_ids if x not in self._source.special_tokens]
        backend.add_special_tokens([backend.id_to_token(token) for token in ordinary])
        if isinstance(backend.decoder, decoders.Metaspace):  # llguidance needs it as a Replace
            space = decoders.Replace(backend.decoder.replacement, " ")
            backend.decoder = decoders.Sequence([space, decoders.ByteFallback()])
        return backend
