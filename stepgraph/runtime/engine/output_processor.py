"""Following sequences from submission to their end: tokens, stop checks, text and metrics."""

import itertools
import logging
import time

import numpy as np

from stepgraph.metrics import EngineStats, Metric
from stepgraph.runtime.request import (
    Order,
    PrefillResult,
    Request,
    Sequence,
    SequenceDelta,
    SequenceEnd,
)
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import AdmittedSequence
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import SamplingParams

logger = logging.getLogger("stepgraph")

_NO_TOKEN = "the logits held NaN or infinity, or the constraints left no token"


class OutputProcessor:
    """Owns the unfinished sequences: it hands them to the scheduler, and decides when each ends.

    A step's tokens are recorded for all rows at once with NumPy. Python looks at a row only if it
    may have ended or is streamed.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        seed: int | list[int],
    ) -> None:
        """Requests that set no seed get one from a generator that `seed` starts."""
        self.unfinished: dict[Sequence, None] = {}  # an ordered set
        self.unfinished_requests: dict[str, Request] = {}  # by id
        self.totals = EngineStats()
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._seeds = np.random.default_rng(seed)
        self._arrival_order = itertools.count()

        # By slot: from this length on, every token gets a stop check.
        self._check_from_length = np.zeros(scheduler.limits.max_num_seqs, np.int32)
        # By slot: whether the sequence is streamed, and when it last gained a token, or 0.
        self._is_streamed = np.zeros(scheduler.limits.max_num_seqs, bool)
        self._last_token_time = np.zeros(scheduler.limits.max_num_seqs)
        self._has_streamed = False  # until then, `append_tokens` skips these two arrays
        # By token id: whether it could stop any request that has been added so far.
        self._may_stop = np.zeros(scheduler.limits.vocab_size, bool)
        self._may_stop[list(eos_ids)] = True
        self._stop_endings: set[str] = set()

    def add_request(self, request: Request) -> None:
        """Give each sequence its seed and arrival order, and queue it in the scheduler.

        It is safe to repeat after an interrupt.
        """
        params = request.sampling_params
        if params:
            self._mark_stop_tokens(params)
        for sequence in request.sequences:
            if sequence in self.unfinished:
                continue
            if params and params.seed is None:
                sequence.seed = self._seeds.bit_generator.random_raw()
            sequence.order = Order(request.priority, True, next(self._arrival_order))
            self.unfinished_requests[request.id] = request
            self.unfinished[sequence] = None
            self._scheduler.add(sequence)

    def admit(self, scheduled: AdmittedSequence) -> None:
        sequence = scheduled.sequence
        request = sequence.request
        self._check_from_length[sequence.slot] = 0
        self._is_streamed[sequence.slot] = request.delta_queue is not None
        if request.delta_queue is not None:
            self._last_token_time[sequence.slot] = 0
            self._has_streamed = True
        if request.metrics.first_scheduled_time is None:
            request.metrics.first_scheduled_time = time.time()
            request.num_cached_tokens = scheduled.cached_tokens
            self.totals.count_prompt(sequence.prompt_length, scheduled.cached_tokens)

    def append_tokens(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """One token for each slot. A negative one means that the sampler found none."""
        scheduler = self._scheduler
        if len(tokens) and tokens.min() < 0:
            has_token = tokens >= 0
            for slot in slots[~has_token].tolist():
                self._finish_without_token(scheduler.running[slot])
            slots = slots[has_token]
            tokens = tokens[has_token]

        scheduler.append_tokens(slots, tokens)
        self.totals.generation_tokens += len(tokens)

        is_due = scheduler.lengths[slots] >= self._check_from_length[slots]
        for slot in slots[is_due | self._may_stop[tokens]].tolist():
            self._check_stop(scheduler.running[slot])
        if self._has_streamed:
            self._stream(slots[self._is_streamed[slots]])

    def finish(self, sequence: Sequence, reason: str, stop: int | str | None = None) -> None:
        if sequence not in self.unfinished:
            return
        self._scheduler.release(sequence)
        if sequence.detokenizer and reason != "abort":
            ended_by_token = reason == "stop" and not isinstance(stop, str)
            stop_string = sequence.detokenizer.close(sequence.tokens, drop_last=ended_by_token)
            if stop_string is not None and reason != "error":
                reason = "stop"
                stop = stop_string
        sequence.stop_reason = stop
        sequence.finish_reason = reason
        self._retire(sequence)

    def fail_request(self, request_id: str, cause: str) -> None:
        """End those of its sequences that have not finished, with `finish_reason="error"`."""
        request = self.unfinished_requests.get(request_id)
        if request is None:
            return
        for sequence in request.sequences:
            if sequence in self.unfinished:
                self._fail(sequence, cause)

    def requeue_all(self) -> None:
        """Schedule everything anew. An interrupt may have come just before a sequence's end."""
        self._scheduler.restart(self.unfinished)
        for sequence in list(self.unfinished):
            if sequence.finish_reason:
                self._retire(sequence)
            elif len(sequence.tokens) > sequence.prompt_length:
                self._check_stop(sequence)

    def metrics(self) -> list[Metric]:
        scheduler = self._scheduler
        num_running = len(scheduler.running)
        num_waiting = len(self.unfinished) - num_running
        usage = 1 - scheduler.pool.num_free / scheduler.pool.num_blocks
        metrics = self.totals.report(scheduler.num_preemptions, num_running, num_waiting, usage)
        metrics += scheduler.prefix_stats.report()
        if scheduler.draft_policy:
            metrics += scheduler.draft_policy.acceptance.report()
        return metrics

    def _mark_stop_tokens(self, params: SamplingParams) -> None:
        if params.stop_token_ids:
            self._may_stop[params.stop_token_ids] = True
        # A stop string can be completed only by a token that writes its last character.
        endings = {stop[-1] for stop in params.stop or ()}
        for ending in endings - self._stop_endings:
            assert self._tokenizer, "the input processor refuses stop strings without one"
            tokens = self._tokenizer.tokens_that_may_write(ending)
            self._may_stop[tokens[tokens < len(self._may_stop)]] = True
            self._stop_endings.add(ending)

    def _check_stop(self, sequence: Sequence) -> None:
        request = sequence.request
        params = request.params
        tokens = self._scheduler.get_token_ids(sequence)
        last = int(tokens[-1])
        detokenizer = sequence.detokenizer if params.stop else None
        if request.metrics.first_token_time is None:
            request.metrics.first_token_time = time.time()

        # A grammar allows EOS only where it is complete, so there even `ignore_eos` stops.
        if last in self._eos_ids and (params.structured_outputs or not params.ignore_eos):
            self.finish(sequence, "stop")
        elif last in (params.stop_token_ids or ()) and _may_end_at_stop_id(sequence, tokens):
            self.finish(sequence, "stop", last)
        elif detokenizer and (stop_string := detokenizer.extend(tokens)):
            self.finish(sequence, "stop", stop_string)
        elif len(tokens) >= sequence.max_length:
            self.finish(sequence, "length")
        elif sequence.slot >= 0:
            self._check_from_length[sequence.slot] = sequence.max_length

    def _stream(self, slots: np.ndarray) -> None:
        """Each of `slots` has gained a token. One that has ended with it has sent its delta."""
        now = time.monotonic()
        last_times = self._last_token_time[slots]
        self.totals.inter_token.add_all(now - last_times[last_times > 0])
        self._last_token_time[slots] = now

        scheduler = self._scheduler
        for slot, length in zip(slots.tolist(), scheduler.lengths[slots].tolist(), strict=True):
            if sequence := scheduler.running.get(slot):
                _queue_delta(sequence, scheduler.token_ids[slot], length, end=None)

    def _finish_without_token(self, sequence: Sequence) -> None:
        """A complete output needs no EOS, which `allowed_token_ids` or `logit_bias` may forbid."""
        constraint = sequence.request.constraint
        tokens = self._scheduler.get_token_ids(sequence)
        if constraint and constraint.is_exhausted(sequence.index, tokens):
            if sequence.detokenizer:
                sequence.detokenizer.close(tokens, drop_last=False)
            self.finish(sequence, "stop")
        else:
            self._fail(sequence, _NO_TOKEN)

    def _fail(self, sequence: Sequence, cause: str) -> None:
        logger.warning("request %s failed: %s", sequence.request.id, cause)
        self.finish(sequence, "error", cause)

    def _retire(self, sequence: Sequence) -> None:
        request = sequence.request
        self.totals.finish_reasons[sequence.finish_reason or ""] += 1
        if request.delta_queue is not None:
            text = sequence.detokenizer.text if sequence.detokenizer else ""
            end = SequenceEnd(text, sequence.finish_reason or "", sequence.stop_reason)
            _queue_delta(sequence, sequence.tokens, len(sequence.tokens), end)
        # The last sequences tend to finish last, so looking from there ends the search early.
        if all(x.finish_reason for x in reversed(request.sequences)):
            self._finish_request(request)
        del self.unfinished[sequence]

    def _finish_request(self, request: Request) -> None:
        """Safe to repeat after an interrupt, which must not lose another caller's output."""
        if not request.finished:
            metrics = request.metrics
            metrics.num_generation_tokens = sum(
                len(sequence.tokens) - sequence.prompt_length for sequence in request.sequences
            )
            metrics.finished_time = time.time()
            self.totals.count_request(metrics, len(request.prompt_token_ids))
        self.unfinished_requests.pop(request.id, None)
        output_queue = request.output_queue
        if output_queue is not None:
            request.output_queue = None
            output_queue.append(request)


def _may_end_at_stop_id(sequence: Sequence, tokens: np.ndarray) -> bool:
    constraint = sequence.request.constraint
    return constraint is None or constraint.ends_at_stop_id(sequence.index, tokens)


def _queue_delta(
    sequence: Sequence, tokens: np.ndarray, length: int, end: SequenceEnd | None
) -> None:
    """Send what is new in `tokens[:length]`."""
    request = sequence.request
    assert request.delta_queue is not None, "the request is streamed"
    start = sequence.num_streamed_tokens
    token_ids = tokens[len(request.prompt_token_ids) + start : length].tolist()
    stop = start + len(token_ids)
    logprobs = sequence.logprobs.read(start, stop) if sequence.logprobs else None
    prefill = None
    if start == 0 and sequence.index == 0:
        prefill = PrefillResult(request.prompt_logprobs, request.num_cached_tokens, request.metrics)
    delta = SequenceDelta(sequence.index, start, token_ids, logprobs, prefill, end)
    request.delta_queue.append((request, delta))
    sequence.num_streamed_tokens = stop
