"""The scheduler and the block pool, against a model of what the device would hold."""

import collections

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stepgraph import SamplingParams
from stepgraph.outputs import RequestMetrics
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.requests import Request, Sequence
from stepgraph.runtime.scheduler import Scheduler

BLOCK, BLOCKS = 4, 12


def next_token(history):
    return (sum(history) + len(history)) % 2


class Scheduling(RuleBasedStateMachine):
    """Each cell of the pretend cache holds the whole prefix whose keys were written there."""

    @initialize(chunked=st.booleans())
    def start(self, chunked):
        limits = Limits(40, 4, 8 if chunked else 40, BLOCK, 2, chunked)
        self.scheduler = Scheduler(limits, BLOCKS)
        self.cells, self.tables, self.histories = {}, {}, {}
        self.flights, self.unfinished, self.arrivals = collections.deque(), [], 0

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=22),
        outputs=st.integers(1, 16),
        priority=st.integers(0, 2),
    )
    def submit(self, prompt, outputs, priority):
        self.arrivals += 1
        request = Request("", None, prompt, SamplingParams(), priority, b"", RequestMetrics(0))
        tokens, order = np.array(prompt, np.int32), (priority, self.arrivals)
        self.unfinished.append(Sequence(request, 0, tokens, len(prompt) + outputs, order))
        self.scheduler.add(self.unfinished[-1])

    @rule(times=st.integers(1, 6))
    def launch(self, times=1):
        for _ in range(times):
            if len(self.flights) == 3:
                self.land()
            if step := self.scheduler.schedule():
                assert step.counts.sum() <= self.scheduler.limits.max_num_batched_tokens
                self.flights.append((step, self.run_on_device(step)))

    @precondition(lambda self: self.flights)
    @rule()
    def land(self):
        step, sampled = self.flights.popleft()
        rows = step.draws & self.scheduler.still_running(step)
        self.scheduler.record(step.slots[rows], sampled[rows])
        for sequence in [self.scheduler.running[slot] for slot in step.slots[rows]]:
            tokens = self.scheduler.tokens_of(sequence).tolist()
            assert tokens[-1] == next_token(tokens[:-1])
            if len(tokens) == sequence.limit:
                self.finish(sequence)

    @precondition(lambda self: self.unfinished)
    @rule(index=st.integers(0, 99))
    def abort(self, index):
        self.finish(self.unfinished[index % len(self.unfinished)])

    @rule()
    def reset_prefixes(self):
        self.scheduler.pool.forget_prefixes()

    @invariant()
    def every_block_is_free_or_held_as_often_as_the_pool_thinks(self):
        pool, running = self.scheduler.pool, self.scheduler.running.values()
        held = collections.Counter(block for sequence in running for block in sequence.blocks)
        assert [pool.holders(block) for block in range(BLOCKS)] == [held[x] for x in range(BLOCKS)]
        assert pool.num_free == BLOCKS - len(held)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(100 * len(self.unfinished)):
            self.launch()
            if self.flights:
                self.land()
        assert not self.unfinished
        assert sorted(self.scheduler.pool.allocate(BLOCKS)) == list(range(BLOCKS))

    def finish(self, sequence):
        self.scheduler.release(sequence)
        sequence.finish_reason = "stop"
        self.unfinished.remove(sequence)

    def run_on_device(self, step):
        for sequence in (admission.sequence for admission in step.admitted):
            self.tables[sequence.slot] = dict(enumerate(sequence.blocks))
            self.histories[sequence.slot] = sequence.tokens.tolist()
        for slot, column, block in zip(*step.new_blocks or ([], [], []), strict=True):
            self.tables[slot][column] = block
        rows = list(zip(step.slots, step.starts, step.starts + step.counts, strict=True))
        for slot, start, end in rows:
            self.cells.update(self.cells_of(slot, range(start, end)))
        sampled = []
        for (slot, _, end), draws in zip(rows, step.draws, strict=True):
            assert self.cells_of(slot, range(end)).items() <= self.cells.items()
            sampled.append(next_token(self.histories[slot]))
            self.histories[slot] += sampled[-1:] * int(draws)
        return np.array(sampled)

    def cells_of(self, slot, positions):
        table, history = self.tables[slot], self.histories[slot]
        return {(table[x // BLOCK], x % BLOCK): history[: x + 1] for x in positions}


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=80, stateful_step_count=60)
