"""What the scheduler hands to the model runner: the rows of one forward pass."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepgraph.runtime.cache.coordinator import BlockTableUpdates
from stepgraph.runtime.cache.recurrent import StateUpdates
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.scheduler.shared_prefixes import PrefixPlan


@dataclass(frozen=True, slots=True)
class AdmittedSequence:
    """A sequence that takes a slot in this step, for the first time or after a preemption."""

    sequence: Sequence
    cached_tokens: int
    """Leading tokens that need no prefill: prefix cache hits, and those from a KV connector."""
    num_external_tokens: int
    """How many of `cached_tokens` come from a KV connector."""


@dataclass(frozen=True, slots=True)
class Step:
    """One batch. A row is one sequence's part of it.

    Decode rows come first, longest context first, and prefill chunks follow.
    """

    slots: np.ndarray
    """[num_rows] The slot of each row's sequence."""
    start_positions: np.ndarray
    """[num_rows] The position of each row's first token.

    With drafts in flight it is an upper bound, until the step's outputs are processed.
    """
    query_lens: np.ndarray
    """[num_rows] The number of tokens in each row, including its room for drafts."""
    is_sampling: np.ndarray
    """[num_rows] Whether the row samples a token. Of a prompt's chunks, only the last does."""
    admission_ids: np.ndarray
    """[num_rows] Tells a row's sequence from a later one that has taken the same slot."""
    num_decodes: int
    num_tokens: int
    admitted: list[AdmittedSequence]
    new_blocks: BlockTableUpdates | None
    decode_query_len: int = 1
    """Above 1 this is a verify step: every row decodes, and is padded to this query length."""
    prefix_plan: PrefixPlan | None = None
    """How the decode rows read their shared prefixes, if that pays."""
    state_updates: StateUpdates | None = None

    @property
    def shape(self) -> tuple[int, int, bool, int]:
        """The number of tokens, the number of rows, whether all decode, and `decode_query_len`."""
        num_rows = len(self.slots)
        return self.num_tokens, num_rows, self.num_decodes == num_rows, self.decode_query_len

    def prefill_chunks(self) -> Iterator[tuple[int, int, int, int]]:
        """For each prefill row: (slot, first token's index in the step, position, query length)."""
        slots = self.slots[self.num_decodes :].tolist()
        positions = self.start_positions[self.num_decodes :].tolist()
        query_lens = self.query_lens[self.num_decodes :].tolist()
        first_token = self.num_decodes
        for slot, position, query_len in zip(slots, positions, query_lens, strict=True):
            yield slot, first_token, position, query_len
            first_token += query_len
