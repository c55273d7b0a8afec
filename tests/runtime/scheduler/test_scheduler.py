"""The scheduler and the block pool, against a model of what the device would hold."""

import collections

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stepgraph import SamplingParams
from stepgraph.outputs import RequestMetrics
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.managers import FullAttentionManager, SlidingWindowManager
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Order, Request, Sequence
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.scheduler.scheduler import Scheduler

BLOCK_SIZE = 4
WINDOWS = [(0,), (6,), (0, 5, 5)]


def next_token(history):
    return (sum(history) + len(history)) % 2


class Scheduling(RuleBasedStateMachine):
    """Each cell of the simulated KV cache holds the whole prefix whose keys were written there."""

    @initialize(
        chunked=st.booleans(), windows=st.sampled_from(WINDOWS), query_len=st.sampled_from([1, 4])
    )
    def start(self, chunked, windows, query_len):
        self.limits = Limits(40, 4, 8 if chunked else 40, BLOCK_SIZE, 2, chunked, query_len)
        self.windows = windows
        managers = [
            SlidingWindowManager(group, self.limits, window)
            if window
            else FullAttentionManager(group, self.limits)
            for group, window in enumerate(windows)
        ]
        cache_config = KVCacheConfig(self.limits, tuple(managers))
        self.num_blocks = cache_config.peak_blocks(40) + 2
        draft_policy = (
            DraftLengthPolicy(query_len, [0] * self.limits.max_verify_rows)
            if query_len > 1
            else None
        )
        self.scheduler = Scheduler(cache_config, self.num_blocks, draft_policy=draft_policy)
        self.cells, self.tables, self.histories = {}, {}, {}
        self.in_flight, self.unfinished, self.arrivals = collections.deque(), [], 0

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=22),
        outputs=st.integers(1, 16),
        priority=st.integers(0, 2),
    )
    def submit(self, prompt, outputs, priority):
        self.arrivals += 1
        tokens, order = np.array(prompt, np.int32), Order(priority, True, self.arrivals)
        request = Request("", None, tokens, priority, RequestMetrics(0), SamplingParams(), salt=b"")
        self.unfinished.append(Sequence(request, 0, tokens, len(prompt) + outputs, order))
        self.scheduler.add(self.unfinished[-1])

    @rule(times=st.integers(1, 6))
    def launch(self, times=1):
        for _ in range(times):
            if len(self.in_flight) == 3:
                self.process_outputs()
            if step := self.scheduler.schedule():
                assert step.query_lens.sum() <= self.scheduler.limits.max_num_batched_tokens
                self.in_flight.append((step, self.run_on_device(step)))

    @precondition(lambda self: self.in_flight)
    @rule()
    def process_outputs(self):
        step, sampled = self.in_flight.popleft()
        num_sampled = np.array(list(map(len, sampled)))
        self.scheduler.rollback_rejected_drafts(step, num_sampled, step.query_lens - 1)
        for position in range(step.decode_query_len):
            rows = (
                step.is_sampling & self.scheduler.active_row_mask(step) & (num_sampled > position)
            )
            tokens = [sampled[row][position] for row in rows.nonzero()[0]]
            self.scheduler.append_tokens(step.slots[rows], np.array(tokens))
            for sequence in [self.scheduler.running[slot] for slot in step.slots[rows]]:
                tokens = self.scheduler.get_token_ids(sequence).tolist()
                assert tokens[-1] == next_token(tokens[:-1])
                if len(tokens) == sequence.max_length:
                    self.finish(sequence)
                assert len(tokens) <= sequence.max_length

    @precondition(lambda self: self.unfinished)
    @rule(index=st.integers(0, 99))
    def abort(self, index):
        self.finish(self.unfinished[index % len(self.unfinished)])

    @rule()
    def reset_prefixes(self):
        self.scheduler.pool.reset_prefix_cache()

    @invariant()
    def reference_counts_match_the_block_tables(self):
        pool, running = self.scheduler.pool, self.scheduler.running.values()
        held = collections.Counter(
            x for s in running for table in s.blocks for x in table if x >= 0
        )
        assert [pool.ref_count(block) for block in range(self.num_blocks)] == [
            held[x] for x in range(self.num_blocks)
        ]
        assert pool.num_free == self.num_blocks - len(held)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(100 * len(self.unfinished)):
            self.launch()
            if self.in_flight:
                self.process_outputs()
        assert not self.unfinished
        assert sorted(self.scheduler.pool.allocate(self.num_blocks)) == list(range(self.num_blocks))

    def finish(self, sequence):
        self.scheduler.release(sequence)
        sequence.finish_reason = "stop"
        self.unfinished.remove(sequence)

    def run_on_device(self, step):
        for sequence in (scheduled.sequence for scheduled in step.admitted):
            self.tables[sequence.slot] = {}
            self.histories[sequence.slot] = sequence.tokens.tolist()
        for slot, column, block in zip(*step.new_blocks or ([], [], []), strict=True):
            self.tables[slot][column] = block
        rows = []
        for row, (slot, start, count) in enumerate(
            zip(step.slots, step.start_positions, step.query_lens, strict=True)
        ):
            history = self.histories[slot]
            start = len(history) - 1 if row < step.num_decodes else start
            num_drafts = count - 1 if step.decode_query_len > 1 else 0
            for _ in range(num_drafts):  # two drafts in three are right
                history.append(next_token(history) ^ (sum(history) % 3 == 0))
            rows.append((slot, start, start + count))
            self.cells.update(self.cells_of(*rows[-1], read=False))
        sampled = []
        for (slot, start, end), is_sampling in zip(rows, step.is_sampling, strict=True):
            assert self.cells_of(slot, start, end, read=True).items() <= self.cells.items()
            history = self.histories[slot]
            first = last = start + 1 if step.decode_query_len > 1 else end
            while last < end and history[last] == next_token(history[:last]):
                last += 1
            if is_sampling:
                history[last:] = [next_token(history[:last])]
            sampled.append(history[first : last + 1])
        return sampled

    def cells_of(self, slot, start, end, read):
        """The cells that these tokens write, or with `read` those that they attend to."""
        table, history, cells = self.tables[slot], self.histories[slot], {}
        for group, window in enumerate(self.windows):
            first = max(0, start + 1 - window) if window else 0
            for x in range(first if read else start, end):
                block = table[group * self.limits.max_blocks + x // BLOCK_SIZE]
                assert (block, x % BLOCK_SIZE) not in cells
                cells[block, x % BLOCK_SIZE] = group, history[: x + 1]
        return cells


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=200, stateful_step_count=60)
