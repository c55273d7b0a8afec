"""The order in which waiting sequences are admitted: by priority, shared prefix and arrival."""

import heapq
import zlib

from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Order, Sequence

PREFIX_STEP_TOKENS = 256
"""Prefixes are compared at multiples of this. A shorter one, like a chat template's, is ignored."""
OVERTAKES_PER_SLOT = 4
"""Times `max_num_seqs`, the most sequences of later calls that may overtake a waiting one."""

_PrefixKey = tuple[int, int, int]
"""(priority, length, checksum). A collision can change only the order of admission."""


class WaitingQueue:
    """Owns the sequences that wait for a slot, and chooses which is next.

    That is the one with the lowest `Sequence.order`, unless another of the same priority shares a
    longer prefix with the sequence that started last. So the prompts' prefix tree is walked depth
    first, and a prefix's requests run together while its blocks are held.

    Nothing overtakes a preempted sequence. Any other can be overtaken by those of its own call,
    and by a bounded number of later ones.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._max_overtakes = OVERTAKES_PER_SLOT * limits.max_num_seqs
        self._sequences: dict[Order, tuple[Sequence, list[_PrefixKey]]] = {}
        # Heaps. An order that has left `_sequences` is dropped when it reaches the top.
        self._all: list[Order] = []
        self._by_prefix: dict[_PrefixKey, list[Order]] = {}
        self._last_prefixes: list[_PrefixKey] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Sequence) -> None:
        order = sequence.order
        may_share = order.is_new and sequence.request.salt is not None
        prefixes = self._prefix_keys(sequence) if may_share else []
        self._sequences[order] = (sequence, prefixes)
        heapq.heappush(self._all, order)
        if prefixes and _can_reuse_prefix(sequence):
            for key in prefixes:
                heapq.heappush(self._by_prefix.setdefault(key, []), order)

    def peek(self) -> Sequence:
        """The sequence to admit next. The queue must not be empty."""
        first, _ = self._sequences[self._all[0]]
        if not self._by_prefix or not first.order.is_new or first.finish_reason:
            return first
        for key in reversed(self._last_prefixes):
            if heap := self._by_prefix.get(key):
                sharer, _ = self._sequences[heap[0]]
                if self._may_overtake(sharer, first):
                    return sharer
        return first

    def remove(self, sequence: Sequence, is_admitted: bool) -> None:
        """With `is_admitted`, those that share its prefix come next."""
        _, prefixes = self._sequences.pop(sequence.order)
        self._drop_removed(self._all)
        for key in prefixes:
            if heap := self._by_prefix.get(key):
                self._drop_removed(heap)
                if not heap:
                    del self._by_prefix[key]
        if is_admitted and prefixes:
            self._last_prefixes = prefixes

    def _may_overtake(self, sequence: Sequence, first: Sequence) -> bool:
        if sequence.order.priority != first.order.priority:
            return False
        # A call returns when its last request ends, so the order within it starves nobody.
        is_same_call = sequence.request.call_id == first.request.call_id
        return is_same_call or sequence.order.number - first.order.number <= self._max_overtakes

    def _drop_removed(self, heap: list[Order]) -> None:
        while heap and heap[0] not in self._sequences:
            heapq.heappop(heap)

    def _prefix_keys(self, sequence: Sequence) -> list[_PrefixKey]:
        """Shortest first. Block hashes would cost far more, and all before a job's first step."""
        request = sequence.request
        assert request.salt is not None
        keys = []
        checksum = zlib.crc32(request.salt)
        for end in range(PREFIX_STEP_TOKENS, sequence.prefill_length, PREFIX_STEP_TOKENS):
            start = end - PREFIX_STEP_TOKENS
            checksum = zlib.crc32(sequence.tokens[start:end].data, checksum)
            if request.block_extra_keys:
                blocks = slice(start // self._block_size, end // self._block_size)
                checksum = zlib.crc32(b"".join(request.block_extra_keys[blocks]), checksum)
            keys.append((sequence.order.priority, end, checksum))
        return keys


def _can_reuse_prefix(sequence: Sequence) -> bool:
    """Not if its request scores or pools every token. Its other samples wait behind the first."""
    sequences = sequence.request.sequences
    return not sequences or sequences[0].max_cached_tokens > 0
