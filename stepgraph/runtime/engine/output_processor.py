"""Following sequences from submission to their end: tokens, text, stops and counts."""

import itertools
import logging
import time

import numpy as np

from stepgraph.metrics import Metric, Totals
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.sampling.grammars.constraint import Constraint
from stepgraph.runtime.scheduler.scheduler import ScheduledSequence, Scheduler
from stepgraph.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger("stepgraph")

_NO_TOKEN = "the logits held NaN or infinity, or the constraints left no token"


class OutputProcessor:
    """Tokens are recorded for all rows at once. Python looks only at rows that may have ended."""

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        seed: int | list[int],
    ) -> None:
        self._scheduler, self._tokenizer, self._eos_ids = scheduler, tokenizer, eos_ids
        self._stop_endings: set[str] = set()
        self._seeds = np.random.default_rng(seed)
        self._arrival_order = itertools.count()
        self._next_look = np.zeros(scheduler.limits.max_num_seqs, np.int32)  # at this length
        self._may_stop = np.zeros(scheduler.limits.vocab_size, bool)  # for some request, ever
        self._may_stop[list(eos_ids)] = True
        self.unfinished: dict[Sequence, None] = {}
        self.totals = Totals()

    def begin(self, request: Request) -> None:
        params = request.params
        if params.stop_token_ids:
            self._may_stop[params.stop_token_ids] = True
        for ending in {stop[-1] for stop in params.stop or ()} - self._stop_endings:
            assert self._tokenizer, "intake refuses stop strings without one"
            tokens = np.array(self._tokenizer.tokens_that_may_write(ending), np.int64)
            self._may_stop[tokens[tokens < len(self._may_stop)]] = True
            self._stop_endings.add(ending)
        for sequence in request.sequences:
            if sequence not in self.unfinished:
                unseeded = params.seed is None
                sequence.seed = (
                    self._seeds.bit_generator.random_raw() if unseeded else sequence.seed
                )
                sequence.order = (request.priority, next(self._arrival_order))
                self.unfinished[sequence] = None
                self._scheduler.add(sequence)

    def admit(self, admission: ScheduledSequence) -> None:
        sequence, request = admission.sequence, admission.sequence.request
        self._next_look[sequence.slot] = 0
        if request.metrics.first_scheduled_time is None:
            request.metrics.first_scheduled_time = time.time()
            request.num_cached_tokens = admission.cached_tokens
            self.totals.count_prompt(sequence.prompt_length, admission.cached_tokens)

    def advance(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        running = self._scheduler.running
        if len(tokens) and tokens.min() < 0:
            for slot in slots[tokens < 0].tolist():
                self._end_without_token(running[slot])
            slots, tokens = slots[tokens >= 0], tokens[tokens >= 0]
        self._scheduler.record(slots, tokens)
        self.totals.generation_tokens += len(tokens)
        due = (self._scheduler.lengths[slots] >= self._next_look[slots]) | self._may_stop[tokens]
        for slot in slots[due].tolist():
            self._look_at(running[slot])

    def fail(self, sequence: Sequence, cause: str) -> None:
        logger.warning("request %s failed: %s", sequence.request.id, cause)
        self.finish(sequence, "error", cause)

    def finish(self, sequence: Sequence, reason: str, stop: int | str | None = None) -> None:
        if sequence not in self.unfinished:
            return
        self._scheduler.release(sequence)
        if sequence.text and reason != "abort":
            ended_by_token = reason == "stop" and not isinstance(stop, str)
            found = sequence.text.close(sequence.tokens, drop_last=ended_by_token)
            if found is not None and reason != "error":
                reason, stop = "stop", found
        sequence.finish_reason, sequence.stop_reason = reason, stop
        self._retire(sequence)

    def restart(self) -> None:
        """Requeue everything. The interruption may have come just before a sequence's end."""
        self._scheduler.restart(self.unfinished)
        for sequence in list(self.unfinished):
            if sequence.finish_reason:
                self._retire(sequence)
            elif len(sequence.tokens) > sequence.prompt_length:
                self._look_at(sequence)

    def metrics(self) -> list[Metric]:
        scheduler, running = self._scheduler, len(self._scheduler.running)
        usage = 1 - scheduler.pool.num_free / scheduler.pool.num_blocks
        waiting = len(self.unfinished) - running
        drafts = scheduler.draft_policy.acceptance.report() if scheduler.draft_policy else []
        return self.totals.report(scheduler.num_preemptions, running, waiting, usage) + drafts

    def _end_without_token(self, sequence: Sequence) -> None:
        """A whole value needs no EOS, which `allowed_token_ids` or `logit_bias` may forbid."""
        constraint = sequence.request.feature_state.get(Constraint)
        tokens = self._scheduler.tokens_of(sequence)
        if constraint and constraint.is_exhausted(sequence.index, tokens):
            if sequence.text:
                sequence.text.close(tokens, drop_last=False)
            self.finish(sequence, "stop")
        else:
            self.fail(sequence, _NO_TOKEN)

    def _retire(self, sequence: Sequence) -> None:
        request, metrics = sequence.request, sequence.request.metrics
        self.totals.finish_reasons[sequence.finish_reason or ""] += 1
        if not request.finished and all(x.finish_reason for x in reversed(request.sequences)):
            lengths = (len(x.tokens) - x.prompt_length for x in request.sequences)
            metrics.num_generation_tokens, metrics.finished_time = sum(lengths), time.time()
            self.totals.count_request(metrics)
            if request.on_finish:
                request.on_finish(request)
        del self.unfinished[sequence]

    def _look_at(self, sequence: Sequence) -> None:
        params, metrics = sequence.request.params, sequence.request.metrics
        tokens = self._scheduler.tokens_of(sequence)
        last, text = int(tokens[-1]), sequence.text if sequence.is_streamed or params.stop else None
        if metrics.first_token_time is None:
            metrics.first_token_time = time.time()

        # A grammar allows EOS only where it is complete, and nothing may follow.
        if last in self._eos_ids and (params.structured_outputs or not params.ignore_eos):
            self.finish(sequence, "stop")
        elif params.stop_token_ids and last in params.stop_token_ids and _may_end(sequence, tokens):
            self.finish(sequence, "stop", last)
        elif text and (found := text.extend(tokens)):
            self.finish(sequence, "stop", found)
        elif len(tokens) >= sequence.max_length:
            self.finish(sequence, "length")
        elif sequence.slot >= 0:
            self._next_look[sequence.slot] = 0 if sequence.is_streamed else sequence.max_length


def _may_end(sequence: Sequence, tokens: np.ndarray) -> bool:
    """Whether the stop id that `tokens` end with ends the sequence."""
    constraint = sequence.request.feature_state.get(Constraint)
    return constraint is None or constraint.ends_at_stop_id(sequence.index, tokens)
