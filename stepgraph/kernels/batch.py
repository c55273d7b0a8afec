"""The tensors that kernels share: the per-sequence state on the device, and one step's inputs.

Every index tensor is int32. A *slot* is a running sequence's fixed index in the device's tables.
A *row* is one sequence's part of a step.

The named tuples from `ScheduleEntry` to `PrefixRow` name the columns of these tensors, in order.
Triton kernels get the same names as offsets from `step/fields.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

PREFILL_TILE = 128
"""The most query tokens in one prefill work item."""
PREFIX_TILE = 128
"""The most queries in one shared-prefix work item, for each KV head: rows by tokens by heads."""
MLA_DECODE_TILE = 16
"""Queries that read a key together in MLA's decode: the fewest that fill a tensor core."""
MIN_SPLIT_TOKENS = 64
"""The length of a KV split is a multiple of this, unless it is a row's last."""


class ScheduleEntry(NamedTuple):
    """The host's order for one row. A `schedule` is [1 + rows, 2], with the row count at [0, 0]."""

    slot: int
    query_len: int  # tokens to compute in this step


class Row(NamedTuple):
    """One sequence's part of a step. A padding row is all zeros."""

    slot: int
    first_token: int  # index among the step's tokens
    query_len: int  # the row's tokens in this step
    seq_len: int  # cached tokens plus `query_len`


class DecodeItem(NamedTuple):
    """A work item of split-KV attention: one KV split of one decode or verify row.

    In `Batch.decode_work`, one arrival counter for each KV head follows these fields.
    """

    first_token: int  # index among the step's tokens
    slot: int
    kv_start: int  # the split covers the key positions [kv_start, kv_end)
    kv_end: int
    seq_len: int  # up to and including the row's first token, so without its drafts
    split: int  # which of the row's splits this is
    num_splits: int  # of the row
    first_partial: int  # where the row's partial results start, if it has several splits
    first_prefix_partial: int  # see `PrefixRow`
    num_prefix_partials: int  # 0 except in the first split of a row with a shared prefix


class PrefillItem(NamedTuple):
    """A work item of prefill attention: up to `PREFILL_TILE` consecutive queries of one row.

    The items at the highest positions see the most keys, so they are listed first.
    """

    first_token: int  # index among the step's tokens
    slot: int
    num_tokens: int
    first_position: int  # of `first_token` in its sequence


class PrefixItem(NamedTuple):
    """A work item of shared-prefix attention: several decode rows, and keys that they all see."""

    slot: int  # of any of the rows: their block tables agree on these keys
    kv_start: int
    kv_end: int
    first_member: int  # the rows are this range of the `member` column of `Batch.prefix_rows`
    num_members: int
    partial: int  # which of each row's prefix partials this item stores


class PrefixRow(NamedTuple):
    """What shared-prefix attention does for one row. All 0 but `member` if it shares nothing."""

    shared_len: int  # `PrefixItem`s cover this many of its first keys, and KV splits the rest
    first_partial: int  # where those items store its partial results
    num_partials: int
    member: int  # not about this row: the column lists rows so that each item's are adjacent


ROW_FIELDS = len(Row._fields)
DECODE_FIELDS = len(DecodeItem._fields)
PREFILL_FIELDS = len(PrefillItem._fields)
PREFIX_ITEM_FIELDS = len(PrefixItem._fields)
PREFIX_ROW_FIELDS = len(PrefixRow._fields)


@dataclass(frozen=True)
class SlotState:
    """The token ids and progress of the sequence in each slot."""

    tokens: Tensor  # [slots, at least max_model_len] the prompt, then everything sampled
    length: Tensor  # [slots] how many tokens are known
    computed: Tensor  # [slots] how many of them are in the KV cache


@dataclass(frozen=True)
class History:
    """Each slot's token ids, as penalties and bans read them."""

    tokens: Tensor  # [slots, max_model_len]
    prompt_length: Tensor  # [slots]


@dataclass(frozen=True)
class Batch:
    """A step's attention metadata. Models read `positions` and pass the rest to attention.

    The work lists keep attention's grids fixed, so that a CUDA graph can replay them. Each
    starts with a header, whose first element is the number of work items in use.

    In a decode step every row has `width` tokens: its newest token, then drafts or padding. It is
    a verify step if that is more than one. Any other step is a mixed step, with rows of any length.
    """

    positions: Tensor  # [num_tokens]
    owners: Tensor  # [num_tokens] the slot of each token's sequence, or -1 for padding
    rows: Tensor  # [num_rows, 4] see `Row`
    block_tables: tuple[Tensor, ...]  # for each cache group, [slots, max_blocks]
    decode_work: Tensor  # [1 + num_rows + target_num_splits, 10 + num_kv_heads] see `DecodeItem`
    prefill_work: Tensor  # [1 + max_items, 4] see `PrefillItem`; only the header in a decode step
    caches: tuple[Tensor, ...]  # [num_blocks, 2 (1 for MLA), num_kv_heads, block_size, head_dim]
    platform: str  # whose kernels run the model's operations
    attention_backend: str  # the name of an `AttentionBackend`
    hidden: Tensor | None = None  # [num_tokens, hidden_size] a draft head's input hidden states
    # The host plans these two. In a step that cannot share, `prefix_work` is only the header.
    prefix_work: Tensor | None = None  # [1 + max_prefix_partials, 6] see `PrefixItem`
    prefix_rows: Tensor | None = None  # [num_rows, 4] see `PrefixRow`
    encoder_lens: Tensor | None = None  # [slots] the keys of each sequence's cross-attention
    # Only for a model with recurrent layers. `recurrent/work.py` describes the last two.
    states: tuple[Tensor, ...] = ()  # each is [entries, ...]
    state_rows: Tensor | None = None
    state_chunks: Tensor | None = None
    token_inputs: tuple[Tensor, ...] = ()  # each is [num_tokens, ...]: an encoder's other inputs

    @property
    def shares_prefixes(self) -> bool:
        """Whether the step may have `PrefixItem`s. Only the device knows whether it has any."""
        return self.prefix_work is not None and self.prefix_work.shape[0] > 1

    @property
    def is_decode_step(self) -> bool:
        return self.prefill_work.shape[0] == 1

    @property
    def width(self) -> int:
        """The query length of the rows in `decode_work`: more than 1 only in a verify step."""
        return self.positions.shape[0] // self.rows.shape[0] if self.is_decode_step else 1

    @property
    def block_table(self) -> Tensor:
        """Inside an operation, a batch has only the layer's own block table and cache."""
        (table,) = self.block_tables
        return table


@dataclass(frozen=True)
class SampleRows:
    """The sequence and position that each row of logits is sampled for."""

    slots: Tensor  # [logit rows] -1 where nothing is sampled: padding, or an unfinished prompt
    positions: Tensor  # [logit rows] the position of the token that the logits predict
    width: int = 1  # consecutive logit rows per sequence: the query length in a verify step


class ScoreParams(NamedTuple):
    """How the dot product of a query and a key becomes an attention score."""

    scale: float  # the softmax scale
    window: int = 0  # sliding window: if not 0, a query sees this many tokens, its own included
    cap: float = 0.0  # soft cap: if not 0, a score becomes cap * tanh(score / cap)


def target_num_splits(num_kv_heads: int) -> int:
    """How many KV splits a step aims for over all its rows: about two programs for each SM."""
    return max(4, 264 // num_kv_heads)
