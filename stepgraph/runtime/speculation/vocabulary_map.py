"""`use_heterogeneous_vocab`: translating between the target's token ids and a draft model's.

Two tokens are the same if they stand for the same bytes. The draft model proposes only tokens that
both vocabularies have, which is known as token-level intersection. It reads the target's tokens
one for one, so that positions agree and its keys and values can share the target's blocks.
"""

import re
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from stepgraph.runtime.text.tokenizer import Tokenizer, byte_level_bytes

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_BYTE_LEVEL_SPACE = "Ġ"
_SENTENCEPIECE_SPACE = "▁"


@dataclass(frozen=True)
class VocabularyMap:
    """The tables that translate token ids, in both directions."""

    to_draft: Tensor  # [target's vocab_size] the token that the draft model reads for each
    to_target: Tensor  # [draft model's vocab_size] 0 where `is_unshared`
    is_unshared: Tensor  # like `to_target`: whether the target lacks the token

    @classmethod
    def between(
        cls, target: Tokenizer, target_size: int, draft: Tokenizer, draft_size: int
    ) -> Self:
        """The sizes are the models', which may have more or fewer tokens than their tokenizers."""
        target_bytes = _token_bytes(target, target_size)
        draft_bytes = _token_bytes(draft, draft_size)
        target_ids = {spelling: token for token, spelling in target_bytes.items()}
        draft_ids = {spelling: token for token, spelling in draft_bytes.items()}
        to_target = [target_ids.get(draft_bytes.get(token, b""), -1) for token in range(draft_size)]
        if max(to_target) < 0:
            raise ValueError("its tokenizer has no token in common with the target's")

        unknown = draft.wrapped.unk_token_id
        if unknown is None or unknown >= draft_size:
            unknown = 0
        to_draft = [
            _nearest_token(target_bytes.get(token, b""), draft_ids, unknown)
            for token in range(target_size)
        ]
        # The draft model's BOS and EOS replace those that it lacks. One token may be both, and is
        # then EOS.
        for target_id, draft_id in zip(_bos_and_eos(target), _bos_and_eos(draft), strict=True):
            is_lacking = target_id in target_bytes and target_bytes[target_id] not in draft_ids
            if is_lacking and draft_id in draft_bytes:
                to_draft[target_id] = draft_id
                to_target[draft_id] = target_id

        target_table = torch.tensor(to_target, dtype=torch.int32)
        draft_table = torch.tensor(to_draft, dtype=torch.int32)
        return cls(draft_table, target_table.clamp(min=0), is_unshared=target_table < 0)

    def to(self, device: torch.device) -> "VocabularyMap":
        return VocabularyMap(*(table.to(device) for table in vars(self).values()))

    def describe(self) -> str:
        num_shared = len(self.to_target[~self.is_unshared].unique())
        return f"{num_shared:,} of the target's {len(self.to_draft):,} tokens can be drafted"


def _token_bytes(tokenizer: Tokenizer, vocab_size: int) -> dict[int, bytes]:
    """By token id. Byte fallback comes first, so that an ordinary token wins when inverting it."""
    wrapped = tokenizer.wrapped
    vocabulary: dict[str, int] = getattr(wrapped, "backend_tokenizer", wrapped).get_vocab()
    space = vocabulary.get(_BYTE_LEVEL_SPACE)
    is_byte_level = space is not None and tokenizer.decode([space], False) == " "
    added = tokenizer.added_tokens
    fallback = {}
    ordinary = {}
    for text, token in sorted(vocabulary.items(), key=lambda item: item[1]):
        if token >= vocab_size or not text:
            continue
        if token in added:
            ordinary[token] = added[token].replace(_SENTENCEPIECE_SPACE, " ").encode()
        elif is_byte_level:
            ordinary[token] = byte_level_bytes(text)
        elif match := _BYTE_TOKEN.fullmatch(text):
            fallback[token] = bytes.fromhex(match[1])
        else:
            ordinary[token] = text.replace(_SENTENCEPIECE_SPACE, " ").encode()
    return fallback | ordinary


def _nearest_token(spelling: bytes, ids: dict[bytes, int], unknown: int) -> int:
    """The token that spells the same, or else its longest ending: what comes next follows that."""
    for start in range(len(spelling)):
        if (token := ids.get(spelling[start:])) is not None:
            return token
    return unknown


def _bos_and_eos(tokenizer: Tokenizer) -> tuple[int, int]:
    """Their ids, or -1."""
    names = tokenizer.wrapped.special_tokens_map
    ids = {text: token for token, text in tokenizer.added_tokens.items()}
    return ids.get(names.get("bos_token"), -1), ids.get(names.get("eos_token"), -1)
