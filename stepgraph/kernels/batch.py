"""The tensors that kernels share: what the device remembers, and what one step works on.

Every index tensor is int32. A *row* is one request's part of a step.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

ROW_FIELDS = 4
PREFILL_FIELDS = 4
DECODE_FIELDS = 8

PREFILL_TILE = 64
"""Queries in one line of prefill attention's work."""
MIN_SPLIT_TOKENS = 64
"""Decode attention never cuts a context into pieces shorter than this."""


@dataclass(frozen=True)
class SlotState:
    """What the device knows about the request in each slot."""

    tokens: Tensor  # [slots, at least max_model_len] the prompt, then everything sampled
    length: Tensor  # [slots] how many tokens are known
    computed: Tensor  # [slots] how many of them are in the cache


@dataclass(frozen=True)
class History:
    tokens: Tensor  # [slots, max_model_len]
    prompt_length: Tensor  # [slots]


@dataclass(frozen=True)
class Batch:
    """Where each token of a step sits. Models read `positions` and hand the rest to attention.

    The work lists keep attention's grids fixed: their first line holds the number of lines in use.

    - A decode line is a stretch of one single-token row's context: (token, slot, begin, end,
      context, which split it is, splits of the row, the row's first partial result), followed by
      an arrival counter for each KV head.
    - A prefill line is a tile of queries: (first token, slot, tokens, first position).

    A decode step gives each row `width` places: a token, then its drafts or padding.
    """

    positions: Tensor  # [tokens]
    owners: Tensor  # [tokens] the slot of each token's request, or -1 for padding
    rows: Tensor  # [rows, 4] (slot, first token, tokens, context length); padding has no tokens
    block_tables: tuple[Tensor, ...]  # a cache group: [slots, max_blocks]
    decode_work: Tensor  # [1 + rows + target_num_splits, 8 + kv_heads]
    prefill_work: Tensor  # [1 + tiles, 4]; a decode step has room for no tile
    caches: tuple[Tensor, ...]  # [blocks, 2 or 1 (latent), kv_heads, block_size, head_size]
    platform: str  # whose kernels run the model's operations
    attention_backend: str
    hidden: Tensor | None = None  # [tokens, size] for a model that drafts from another's states

    @property
    def width(self) -> int:
        return len(self.positions) // len(self.rows) if len(self.prefill_work) == 1 else 1

    @property
    def block_table(self) -> Tensor:
        """Inside an operation, a batch has only the layer's own table and cache."""
        (table,) = self.block_tables
        return table


@dataclass(frozen=True)
class Draws:
    """Whose logits each row holds."""

    slots: Tensor  # [rows] -1 where nothing is drawn: padding, or a prompt that is not finished
    positions: Tensor  # [rows] the position of the token that the logits predict
    width: int = 1  # so many rows in turn are one request's, each after one more of its drafts


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a score."""

    scale: float
    window: int = 0  # if not 0, a query sees only so many tokens, its own among them
    cap: float = 0.0  # if not 0, a score is cap * tanh(score / cap)


def target_num_splits(kv_heads: int) -> int:
    """Into how many stretches to cut a step's contexts, for about two programs a multiprocessor."""
    return max(4, 264 // kv_heads)
