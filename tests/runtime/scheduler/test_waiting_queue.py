"""Requests that share a prefix run together, and the prefix is computed and stored once."""

import collections
import itertools
import random

import numpy as np
import pytest

from stepgraph import SamplingParams
from stepgraph.outputs import RequestMetrics
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.managers import FullAttentionManager
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Order, Request, Sequence
from stepgraph.runtime.scheduler import waiting_queue
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.waiting_queue import OVERTAKES_PER_SLOT, WaitingQueue
from tests.engines import engine_of, metric, prompts_of, run, sampled, small_llm, tokens_of

BLOCK_SIZE = 16


def limits_of(num_slots, token_budget=4096):
    return Limits(4096, num_slots, token_budget, BLOCK_SIZE, 1000)


class Arrivals:
    """Makes sequences, numbered in the order of their arrival."""

    def __init__(self):
        self.chance = random.Random(0)
        self._numbers = itertools.count()

    def tokens(self, count):
        return self.chance.choices(range(1000), k=count)

    def sequence(self, prefix, call_id=0, priority=0, num_outputs=1, salt=b""):
        number = next(self._numbers)
        tokens = np.array([*prefix, 1000 + number, *self.tokens(7)], np.int32)
        request = Request(str(number), None, tokens, priority, RequestMetrics(0), SamplingParams())
        request.call_id = call_id
        request.salt = salt
        order = Order(priority, True, number)
        sequence = Sequence(request, 0, tokens, len(tokens) + num_outputs, order)
        request.sequences.append(sequence)
        return sequence


@pytest.fixture
def arrivals():
    return Arrivals()


def admission_order(sequences, num_slots=2):
    """Indices into `sequences`."""
    queue = WaitingQueue(limits_of(num_slots))
    for sequence in sequences:
        queue.add(sequence)
    indices = {sequence: index for index, sequence in enumerate(sequences)}
    order = []
    while queue:
        sequence = queue.peek()
        queue.remove(sequence, is_admitted=True)
        order.append(indices[sequence])
    return order


def test_a_prefix_tree_is_walked_depth_first_in_order_of_arrival(arrivals):
    system, other, first, second = (arrivals.tokens(300) for _ in range(4))
    prefixes = [system + first, other, system + second, system + first, other, system + second]
    assert admission_order([arrivals.sequence(x) for x in prefixes]) == [0, 3, 2, 5, 1, 4]


@pytest.mark.parametrize(("num_templates", "length"), [(1, 0), (3, 60), (1, 600)])
def test_short_templates_or_one_common_prefix_keep_the_order(arrivals, num_templates, length):
    templates = [arrivals.tokens(length) for _ in range(num_templates)]
    prompts = [templates[x % num_templates] + arrivals.tokens(100 * (x % 7)) for x in range(30)]
    assert admission_order([arrivals.sequence(x) for x in prompts]) == list(range(30))


def test_nothing_overtakes_across_priorities(arrivals):
    prefix = arrivals.tokens(300)
    queue = WaitingQueue(limits_of(2))
    started, sharer = (arrivals.sequence(prefix, priority=1) for _ in range(2))
    urgent = arrivals.sequence([], priority=0)
    queue.add(started)
    queue.add(sharer)
    queue.remove(started, is_admitted=True)
    queue.add(urgent)
    assert queue.peek() is urgent


def test_only_requests_that_can_use_the_prefix_overtake(arrivals):
    prefix = arrivals.tokens(300)
    sequences = [arrivals.sequence(x) for x in (prefix, [], prefix, prefix, prefix, prefix, prefix)]
    sequences[2].request.salt = b"another"
    sequences[3].request.salt = None
    sequences[4].request.block_extra_keys = [b"an image"]
    sequences[5].max_cached_tokens = 0
    assert admission_order(sequences) == [0, 6, 1, 2, 3, 4, 5]


def test_later_calls_overtake_a_request_by_a_bounded_number(arrivals):
    prefix = arrivals.tokens(300)
    prefixes = [prefix, [], *[prefix] * 40]
    sequences = [arrivals.sequence(x, call_id=call) for call, x in enumerate(prefixes)]
    assert admission_order(sequences, num_slots=2).index(1) == 1 + 2 * OVERTAKES_PER_SLOT


def test_a_preempted_sequence_goes_before_those_that_share_a_prefix(arrivals):
    prefix = arrivals.tokens(300)
    started, sharer, preempted = (arrivals.sequence(x) for x in (prefix, prefix, []))
    queue = WaitingQueue(limits_of(2))
    queue.add(started)
    queue.add(sharer)
    queue.remove(started, is_admitted=True)
    preempted.mark_started(1)
    queue.add(preempted)
    assert queue.peek() is preempted


def run_job(scheduler, sequences):
    """Yields each step. Every sampled token is 0."""
    for sequence in sequences:
        scheduler.add(sequence)
    while step := scheduler.schedule():
        yield step
        slots = step.slots[step.is_sampling]
        scheduler.append_tokens(slots, np.zeros(len(slots), np.int32))
        for sequence in [scheduler.running[slot] for slot in slots]:
            if scheduler.lengths[sequence.slot] == sequence.max_length:
                scheduler.release(sequence)
                sequence.finish_reason = "length"


@pytest.mark.parametrize("token_budget", [100, 4096])
@pytest.mark.parametrize("num_outputs", [4, 100])
def test_a_shuffled_job_computes_and_stores_each_prefix_once(arrivals, token_budget, num_outputs):
    """The cache holds one path of the tree and a few endings, and long outputs overflow it."""
    systems = [arrivals.tokens(512) for _ in range(3)]
    documents = [system + arrivals.tokens(256) for system in systems for _ in range(4)]
    prefixes = documents * 10
    arrivals.chance.shuffle(prefixes)
    sequences = [arrivals.sequence(x, num_outputs=num_outputs) for x in prefixes]
    limits = limits_of(8, token_budget)
    scheduler = Scheduler(KVCacheConfig(limits, (FullAttentionManager(0, limits),)), 80)

    num_prefix_tokens = 0
    for step in run_job(scheduler, sequences):
        for _, _, position, query_len in step.prefill_chunks():
            num_prefix_tokens += max(0, min(position + query_len, 768) - position)
        tables = collections.defaultdict(set)
        for sequence in scheduler.running.values():
            tables[sequence.block_hashes[47]].add(tuple(sequence.blocks[0][:48]))
        assert {len(x) for x in tables.values()} == {1}

    assert all(sequence.finish_reason for sequence in sequences)
    assert bool(scheduler.num_preemptions) == (num_outputs == 100)
    # A prefix is lost only if all that hold it are preempted, and the others need its blocks.
    max_lost = 1024 if scheduler.num_preemptions else 0
    assert 0 <= num_prefix_tokens - (3 * 512 + 12 * 256) <= max_lost


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
@pytest.mark.parametrize("fields", [{}, {"logprobs": 1}, {"prompt_logprobs": 1}])
def test_the_samples_of_a_request_share_its_prompt(
    checkpoint, monkeypatch, enable_prefix_caching, fields
):
    llm = small_llm(checkpoint("qwen3"), enable_prefix_caching=enable_prefix_caching)
    scheduler = engine_of(llm).core.scheduler
    schedule = scheduler.schedule
    prefill_lengths = []
    tables = []

    def recording_schedule():
        step = schedule()
        if step:
            prefill_lengths.extend(query_len for *_, query_len in step.prefill_chunks())
            tables.extend(tuple(x.sequence.blocks[0][:9]) for x in step.admitted)
        return step

    monkeypatch.setattr(scheduler, "schedule", recording_schedule)
    run(llm, prompts_of(150), sampled(3, n=4, **fields))
    assert sum(prefill_lengths) == 9 * BLOCK_SIZE + 4 * 6
    assert tables == [tables[0]] * 4


def test_unseeded_samples_do_not_depend_on_the_order_of_admission(checkpoint, monkeypatch):
    stems = [x["prompt_token_ids"] for x in prompts_of(64, 64, 64)]
    endings = [x["prompt_token_ids"] for x in prompts_of(*[5] * 12, seed=1)]
    prompts = [{"prompt_token_ids": stems[x % 3] + ending} for x, ending in enumerate(endings)]
    tokens = []
    hits = []
    for step_tokens in (256, 32):
        monkeypatch.setattr(waiting_queue, "PREFIX_STEP_TOKENS", step_tokens)
        llm = small_llm(checkpoint("qwen3"), max_model_len=96, num_gpu_blocks_override=6)
        tokens.append(tokens_of(run(llm, prompts, sampled(4))))
        hits.append(metric(llm, "prefix_cache_hits"))
    assert tokens[0] == tokens[1]
    assert hits[0] < hits[1] == 9 * 64
