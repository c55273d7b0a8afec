"""Planning shared-prefix attention: which decode rows read which blocks together.

Running sequences are kept sorted by their block tables. Those that share a prefix are then
neighbours, and the lengths that neighbours have in common describe the whole prefix tree. A plan
cuts that tree into groups, one level at a time, and each group into the work items of
`kernels/attention/shared_prefix.py`.

It depends only on which sequences decode, so most steps reuse the previous step's plan.
"""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepgraph.kernels.host_math import cdiv
from stepgraph.runtime.cache.block_hashes import common_prefix_length
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Sequence

# The cost model is measured on Hopper. Its unit is the time in which one row reads one key alone.
TILE_COST = 2
"""Of each key, for a work item. Rows that read the same key often find it in the L2 cache."""
_ITEM_OVERHEAD = 256
"""Starting and ending a work item takes as long as so many of its keys."""
MIN_PREFIX_TOKENS = 128
"""A group must share this many tokens beyond its parent's, to pay for the partial results."""
MIN_SAVED_BYTES = 16 * 2**20
"""A step must gain the time of reading this much in each layer, to pay for two more kernels."""

_NUM_SMS = 132
_KV_TILE = 128
"""A KV split is whole tiles of this many keys, unless it is its group's last."""
_SPLIT_CANDIDATES = np.array([1, 2, 3, 4, 5, 6, 8, 11, 16, 22, 32])[:, None]


class AttentionShape(NamedTuple):
    """What the planner needs to know of the layers that can share."""

    cache_group: int  # whose block tables are compared
    num_kv_heads: int
    tokens_per_item: int  # the most query tokens that a work item may have
    token_bytes: int  # of one layer's cache
    reads_per_token: float = 0  # of each key without sharing, if a row's queries fill several tiles


@dataclass(frozen=True, eq=False)
class PrefixPlan:
    """One step's plan, as columns named after the fields in `kernels/batch.py`."""

    items: dict[str, np.ndarray]
    """Of `PrefixItem`."""
    rows: dict[str, np.ndarray]
    """Of `PrefixRow`, for the step's decode rows."""
    saved_tokens: int
    """How many fewer tokens' keys and values a layer reads."""


class _Groups(NamedTuple):
    """Nodes of the prefix tree. Each is a range of the sorted rows, and a range of their keys."""

    first_member: np.ndarray
    num_members: np.ndarray
    kv_start: np.ndarray
    kv_end: np.ndarray

    @property
    def kv_lens(self) -> np.ndarray:
        return self.kv_end - self.kv_start

    def num_tiles(self, rows_per_item: int) -> np.ndarray:
        return cdiv(self.num_members, rows_per_item)


class SharedPrefixPlanner:
    """Owns the running sequences' order by block table, and the latest plan."""

    def __init__(self, limits: Limits, shape: AttentionShape) -> None:
        self._limits = limits
        self._shape = shape
        self.reset()

    def reset(self) -> None:
        self._tables: list[bytes] = []
        """Sorted. Each is the part of a block table that other sequences may share."""
        self._slots: list[int] = []
        self._common_lens: list[int] = []
        """For each table, the tokens that it has in common with the one before."""
        self._may_share: bool | None = None
        self._planned_for: tuple[bytes, int] | None = None
        self._plan: PrefixPlan | None = None

    def add(self, sequence: Sequence) -> None:
        """It has its slot and its prompt's blocks."""
        # Without the last token, which a draft model reads again as a query.
        num_blocks = (sequence.prefill_length - 1) // self._limits.block_size
        if num_blocks * self._limits.block_size < MIN_PREFIX_TOKENS:
            return
        blocks = sequence.blocks[self._shape.cache_group][:num_blocks]
        table = np.array(blocks, np.int32).tobytes()
        index = bisect.bisect(self._tables, table)
        self._tables.insert(index, table)
        self._slots.insert(index, sequence.slot)
        self._common_lens.insert(index, self._common_len(index))
        if index + 1 < len(self._tables):
            self._common_lens[index + 1] = self._common_len(index + 1)
        self._forget_plan()

    def remove(self, slot: int) -> None:
        if slot not in self._slots:
            return
        index = self._slots.index(slot)
        del self._tables[index]
        del self._slots[index]
        common_len = self._common_lens.pop(index)
        if index < len(self._tables):
            self._common_lens[index] = min(self._common_lens[index], common_len)
        self._forget_plan()

    def plan(self, slots: np.ndarray, query_len: int) -> PrefixPlan | None:
        """For a step whose first rows decode these slots. None if sharing would not pay."""
        if self._may_share is None:
            self._may_share = max(self._common_lens, default=0) >= MIN_PREFIX_TOKENS
        if not self._may_share:
            return None
        step = (slots.tobytes(), query_len)
        if step != self._planned_for:
            self._plan = self._make_plan(slots, query_len)
            self._planned_for = step
        return self._plan

    def _forget_plan(self) -> None:
        self._may_share = None
        self._planned_for = None

    def _common_len(self, index: int) -> int:
        if index == 0:
            return 0
        previous = self._tables[index - 1]
        table = self._tables[index]
        if previous[:4] != table[:4]:  # the first block: the usual case, and quick
            return 0
        num_blocks = common_prefix_length(
            np.frombuffer(previous, np.int32), np.frombuffer(table, np.int32)
        )
        return num_blocks * self._limits.block_size

    def _make_plan(self, slots: np.ndarray, query_len: int) -> PrefixPlan | None:
        num_rows = len(slots)
        row_by_slot = np.full(self._limits.max_num_seqs, -1)
        row_by_slot[slots] = np.arange(num_rows)
        rows = row_by_slot[self._slots]
        (decoding,) = (rows >= 0).nonzero()
        rows_per_item = self._shape.tokens_per_item // query_len
        if min(len(decoding), rows_per_item) < 2:
            return None
        members = rows[decoding]
        # Two members have in common the least of what all the tables between them do.
        links = np.array(self._common_lens[1 : decoding[-1] + 1])
        common_lens = np.minimum.reduceat(links, decoding[:-1])

        max_partials = self._limits.max_prefix_partials(num_rows)
        reads_per_row = max(1, math.ceil(self._shape.reads_per_token * query_len))
        gains = functools.partial(_gains, rows_per_item, reads_per_row)
        levels = _find_levels(common_lens, gains, max_partials)
        if not levels:
            return None
        groups = _Groups(*map(np.concatenate, zip(*levels, strict=True)))
        if gains(groups).sum() * self._shape.token_bytes < MIN_SAVED_BYTES:
            return None

        num_tiles = groups.num_tiles(rows_per_item)
        split_lens = _choose_split_lens(groups, num_tiles * self._shape.num_kv_heads, max_partials)
        num_splits = cdiv(groups.kv_lens, split_lens)
        shared_lens, num_partials, first_partials = _walk_levels(
            levels, num_splits, members, num_rows
        )
        return PrefixPlan(
            items=_make_items(
                groups, slots[members], rows_per_item, split_lens, num_splits, first_partials
            ),
            rows={
                "shared_len": shared_lens,
                "first_partial": num_partials.cumsum() - num_partials,
                "num_partials": num_partials,
                "member": members,
            },
            saved_tokens=int((groups.num_members - num_tiles) @ groups.kv_lens),
        )


def _choose_split_lens(groups: _Groups, num_tiles: np.ndarray, max_partials: int) -> np.ndarray:
    """Each group's length of KV split, so that the SMs finish soonest and the partials fit.

    A candidate cuts the longest prefix into so many splits, and the others into splits as long.
    The arrays here are [candidates, groups]. `num_tiles` counts all KV heads.
    """
    kv_lens = groups.kv_lens
    num_splits = cdiv(kv_lens * _SPLIT_CANDIDATES, kv_lens.max())
    split_lens = cdiv(kv_lens, num_splits * _KV_TILE) * _KV_TILE
    num_splits = cdiv(kv_lens, split_lens)

    num_programs = num_splits @ num_tiles
    mean_cost = kv_lens @ num_tiles / num_programs + _ITEM_OVERHEAD
    num_waves = cdiv(num_programs, _NUM_SMS)
    cost = np.maximum(num_waves * mean_cost, split_lens.max(1) + _ITEM_OVERHEAD)
    cost[num_splits @ groups.num_members > max_partials] = np.inf  # never the first candidate
    return split_lens[cost.argmin()]


def _gains(rows_per_item: int, reads_per_row: int, groups: _Groups) -> np.ndarray:
    """The time that each group gains by reading its keys together. It may be negative."""
    cost_apart = groups.num_members * reads_per_row * groups.kv_lens
    cost_together = TILE_COST * groups.num_tiles(rows_per_item) * (groups.kv_lens + _ITEM_OVERHEAD)
    return cost_apart - cost_together


def _find_levels(
    common_lens: np.ndarray, gains: Callable[[_Groups], np.ndarray], max_partials: int
) -> list[_Groups]:
    """The groups that gain, by level from the root. `common_lens[i]` is of members i and i + 1.

    The keys of a node that would not gain go to its children. A member needs a partial for each
    group that it is in. If they do not fit, the search starts again and passes over more nodes.
    """
    min_len = MIN_PREFIX_TOKENS
    levels: list[_Groups] = []
    num_partials = 0
    # For each pair of members: how far the search has come, and how far its groups reach.
    depths = np.zeros_like(common_lens)
    shared_lens = np.zeros_like(common_lens)
    while (is_linked := common_lens >= depths + min_len).any():
        (edges,) = np.diff(is_linked, prepend=False, append=False).nonzero()
        first = edges[0::2]
        num_links = edges[1::2] - first
        # Each range reaches to the next node's start, so the links between must not count.
        kv_end = np.minimum.reduceat(np.where(is_linked, common_lens, common_lens.max()), first)
        nodes = _Groups(first, num_links + 1, shared_lens[first], kv_end)
        pays = gains(nodes) > 0
        depths[is_linked] = kv_end.repeat(num_links)
        shared_lens[is_linked] = np.where(pays, kv_end, nodes.kv_start).repeat(num_links)
        if pays.any():
            levels.append(_Groups(*(column[pays] for column in nodes)))
            num_partials += int(levels[-1].num_members.sum())
        if num_partials > max_partials:
            min_len *= 2
            levels = []
            num_partials = 0
            depths[:] = 0
            shared_lens[:] = 0
    return levels


def _walk_levels(
    levels: list[_Groups], num_splits: np.ndarray, members: np.ndarray, num_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the root down, each group gives its rows one partial for each of its KV splits.

    Returns each row's shared length and number of partials, and each group's first partial.
    """
    shared_lens = np.zeros(num_rows, int)
    num_partials = np.zeros(num_rows, int)
    first_partials = []
    first_group = 0
    for level in levels:
        first_partials.append(num_partials[members[level.first_member]])
        group, offset = _enumerate_ranges(level.num_members)
        rows = members[level.first_member[group] + offset]
        shared_lens[rows] = level.kv_end[group]
        num_partials[rows] += num_splits[first_group + group]
        first_group += len(level.first_member)
    return shared_lens, num_partials, np.concatenate(first_partials)


def _make_items(
    groups: _Groups,
    member_slots: np.ndarray,
    rows_per_item: int,
    split_lens: np.ndarray,
    num_splits: np.ndarray,
    first_partials: np.ndarray,
) -> dict[str, np.ndarray]:
    """An item for each tile of each KV split of each group, the longest first."""
    num_tiles = groups.num_tiles(rows_per_item)
    group, offset = _enumerate_ranges(num_tiles * num_splits)
    split, tile = np.divmod(offset, num_tiles[group])
    kv_start = groups.kv_start[group] + split * split_lens[group]
    kv_end = np.minimum(kv_start + split_lens[group], groups.kv_end[group])
    items = {
        "slot": member_slots[groups.first_member[group]],
        "kv_start": kv_start,
        "kv_end": kv_end,
        "first_member": groups.first_member[group] + tile * rows_per_item,
        "num_members": np.minimum(groups.num_members[group] - tile * rows_per_item, rows_per_item),
        "partial": first_partials[group] + split,
    }
    order = (kv_start - kv_end).argsort(kind="stable")
    return {name: column[order] for name, column in items.items()}


def _enumerate_ranges(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ranges laid end to end, each element's range and its offset in that range."""
    ranges = np.arange(len(lengths)).repeat(lengths)
    return ranges, np.arange(len(ranges)) - (lengths.cumsum() - lengths)[ranges]
