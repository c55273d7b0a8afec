"""Plans for shared-prefix attention, against the block tables that they were made from."""

import random
import types

import numpy as np
import pytest

from stepgraph.runtime.limits import Limits
from stepgraph.runtime.scheduler import shared_prefixes
from stepgraph.runtime.scheduler.shared_prefixes import AttentionShape, SharedPrefixPlanner

BLOCK_SIZE = 16
LIMITS = Limits(2**17, 256, 4096, BLOCK_SIZE, vocab_size=100)
SHAPE = AttentionShape(cache_group=0, num_kv_heads=8, tokens_per_item=32, token_bytes=4096)


class Running:
    """A planner, and the block table in each slot."""

    def __init__(self):
        self.planner = SharedPrefixPlanner(LIMITS, SHAPE)
        self.tables = {}
        self._next_block = 0

    def add(self, prefix, num_own_blocks):
        slot = min(set(range(LIMITS.max_num_seqs)) - self.tables.keys())
        table = [*prefix, *range(self._next_block, self._next_block + num_own_blocks)]
        self._next_block += num_own_blocks
        self.tables[slot] = table
        length = len(table) * BLOCK_SIZE
        self.planner.add(types.SimpleNamespace(slot=slot, blocks=[table], prefill_length=length))
        return table

    def add_group(self, size, num_tokens, prefix=()):
        table = self.add(prefix, num_tokens // BLOCK_SIZE + 1)
        for _ in range(size - 1):
            self.add(table[:-1], 1)
        return table[:-1]

    def remove(self, slot):
        del self.tables[slot]
        self.planner.remove(slot)

    def checked_plan(self, slots=None, query_len=1):
        """A row's items must cover its shared keys exactly once, from blocks that are its own."""
        slots = list(self.tables) if slots is None else slots
        plan = self.planner.plan(np.array(slots), query_len)
        if plan is None:
            return None
        rows = plan.rows
        ranges = [{} for _ in slots]
        num_reads = 0
        for fields in zip(*plan.items.values(), strict=True):
            item = types.SimpleNamespace(**dict(zip(plan.items, fields, strict=True)))
            assert 0 < item.num_members * query_len <= SHAPE.tokens_per_item
            assert item.kv_start < item.kv_end
            num_reads += item.kv_end - item.kv_start
            blocks = slice(item.kv_start // BLOCK_SIZE, -(-item.kv_end // BLOCK_SIZE))
            for row in rows["member"][item.first_member : item.first_member + item.num_members]:
                assert self.tables[slots[row]][blocks] == self.tables[item.slot][blocks]
                assert item.partial not in ranges[row]
                ranges[row][item.partial] = (item.kv_start, item.kv_end)

        for row, by_partial in enumerate(ranges):
            assert sorted(by_partial) == list(range(rows["num_partials"][row]))
            starts, ends = np.array([(0, 0), *sorted(by_partial.values())]).T
            assert starts[1:].tolist() == ends[:-1].tolist()
            assert ends[-1] == rows["shared_len"][row] < len(self.tables[slots[row]]) * BLOCK_SIZE
        assert rows["first_partial"].tolist() == [0, *rows["num_partials"].cumsum()[:-1]]
        assert rows["num_partials"].sum() <= LIMITS.max_prefix_partials(len(slots))
        assert plan.saved_tokens == rows["shared_len"].sum() - num_reads
        return plan


@pytest.mark.parametrize("seed", range(6))
def test_plans_stay_right_as_sequences_come_and_go(monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 2:
        monkeypatch.setattr(shared_prefixes, "TILE_COST", 0)
        monkeypatch.setattr(shared_prefixes, "MIN_PREFIX_TOKENS", 1)
    running = Running()
    num_plans = 0
    for _ in range(40):
        for _ in range(rng.randint(0, 6)):
            parent = rng.choice([[], *running.tables.values()])
            length = rng.choice([len(parent), len(parent) - 1, rng.randint(0, len(parent))])
            running.add(parent[:length], rng.choice([1, 2, 9, 70]))
        for slot in rng.sample(list(running.tables), len(running.tables) // 20):
            running.remove(slot)
        decoding = [slot for slot in running.tables if rng.random() < 0.9]
        rng.shuffle(decoding)
        num_plans += bool(decoding and running.checked_plan(decoding, rng.choice([1, 1, 3])))
    assert num_plans > 10


def test_a_system_prompt_and_each_prompt_under_it_are_two_levels():
    running = Running()
    system_prompt = running.add_group(1, 2048)
    for _ in range(4):
        running.add_group(8, 1024, system_prompt)
    plan = running.checked_plan()
    assert plan.rows["shared_len"].tolist() == [2048] + [3072] * 32
    assert plan.saved_tokens == (33 - 2) * 2048 + 4 * 7 * 1024


@pytest.mark.parametrize(
    ("num_groups", "size", "num_tokens", "query_len"),
    [(100, 2, 4096, 1), (60, 4, 256, 1), (1, 200, 112, 1), (1, 8, 256, 1), (1, 200, 4096, 17)],
    ids=["pairs", "small groups", "a short prefix", "a small batch", "a row fills a tile"],
)
def test_there_is_no_plan_where_it_would_not_pay(num_groups, size, num_tokens, query_len):
    running = Running()
    for _ in range(num_groups):
        running.add_group(size, num_tokens)
    assert running.checked_plan(query_len=query_len) is None


def test_two_rows_of_mla_with_drafts_gain_from_one_tile():
    running = Running()
    shape = AttentionShape(0, 1, tokens_per_item=8, token_bytes=1152, reads_per_token=1)
    running.planner = SharedPrefixPlanner(LIMITS, shape)
    running.add_group(32, 4096)
    assert running.checked_plan(query_len=4).saved_tokens == 16 * 4096


def test_a_deep_tree_keeps_its_long_prefix_within_the_room_for_partials():
    running = Running()
    prefix = []
    for _ in range(40):
        prefix = running.add_group(1, 512, prefix)
    running.add_group(200, 8192, prefix)
    assert running.checked_plan().rows["shared_len"][-1] == 40 * 512 + 8192


def test_a_plan_is_made_again_only_when_the_rows_change():
    running = Running()
    running.add_group(64, 1024)
    plan = running.checked_plan()
    assert running.checked_plan() is plan
    running.remove(0)
    assert running.checked_plan().saved_tokens == plan.saved_tokens - 1024
