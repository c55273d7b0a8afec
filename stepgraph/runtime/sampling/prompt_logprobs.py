"""Scoring prompts: the logprob of each of their tokens, a few hundred positions at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling import logprobs_reference as reference
from stepgraph.runtime.engine.feature import Feature, OutputHandler
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import download, upload
from stepgraph.runtime.runner.variants import ModelVariant, variant_for
from stepgraph.runtime.sampling.logprobs import WIDEST_IN_KERNEL, alternatives
from stepgraph.runtime.scheduler.scheduler import Step

_MOST_ENTRIES = 2**22
"""Of one turn: rows that want the whole vocabulary go a few at a time."""
_MOST_BYTES = 2**34


@dataclass(frozen=True)
class _Span:
    """The logits at `count` positions from `start`, which score the tokens after them."""

    sequence: Sequence
    slot: int
    first_token: int
    start: int
    count: int


_Group = tuple[list[_Span], list[np.ndarray]]
"""Spans of one width, and the arrays that their entries arrive in."""


class PromptLogprobs(Feature):
    """A request's first sequence scores the prompt. It reuses only what it has already scored."""

    def __init__(
        self,
        platform: Platform,
        variants: list[ModelVariant],
        buffers: StepBuffers,
        tokens: Tensor,
        max_logprobs: int,
        normalize: bool,
        finish: Callable[[Sequence], None],
    ) -> None:
        """`finish` ends a sequence that has `max_tokens=0`."""
        self._finish = finish
        self._platform, self._buffers, self._tokens = platform, buffers, tokens
        self._variants, self._max_logprobs = variants, max_logprobs
        # The width of the entries is what limits a row here.
        everything = tokens.new_full((len(tokens),), buffers.logits.shape[1])
        self._query = reference.LogprobQuery(everything, normalize=normalize)
        self._scoring: dict[int, Sequence] = {}

    def warm_up(self) -> None:
        nobody = Draws(self._tokens.new_full((1,), -1), self._tokens.new_zeros(1))
        logits, entries = self._buffers.logits[:1], self._tokens.new_empty((1, 1, 3))
        self._platform.rank_tokens(logits, nobody, self._tokens, self._query, entries)

    def check(self, request: Request) -> None:
        if (asked := request.params.prompt_logprobs) is not None:
            vocab_size = self._buffers.logits.shape[1]
            width = 1 + alternatives("prompt_logprobs", asked, self._max_logprobs, vocab_size)
            positions = len(request.prompt_ids) - 1
            if positions * width * 12 > _MOST_BYTES:
                raise ValueError(f"prompt_logprobs={asked} would take over 16 GiB for this prompt")
            request.prompt_logprobs = np.empty((positions, width, 3), np.int32)
            request.sequences[0].max_cached_tokens = 0

    def admit(self, sequence: Sequence) -> None:
        if sequence.is_scoring or sequence.max_cached_tokens < sequence.prompt_length - 1:
            self._scoring[sequence.slot] = sequence

    def release(self, slot: int) -> None:
        self._scoring.pop(slot, None)

    def after_step(self, step: Step) -> OutputHandler | None:
        if not self._scoring or step.num_decodes == len(step.slots):
            return None
        by_width: dict[int, list[_Span]] = {}
        ending: list[Sequence] = []
        for slot, first_token, start, count in step.chunks():
            sequence = self._scoring.get(slot)
            if sequence and (scores := sequence.request.prompt_logprobs) is not None:
                begin, end = max(start, sequence.max_cached_tokens), min(start + count, len(scores))
                if begin < end:
                    span = _Span(sequence, slot, first_token + begin - start, begin, end - begin)
                    by_width.setdefault(scores.shape[1], []).append(span)
                if sequence.is_scoring and start + count == sequence.prefill_length:
                    ending.append(sequence)
        head = self._variants[variant_for(self._variants, step)].head
        groups = [(spans, self._score(spans, width, head)) for width, spans in by_width.items()]
        return partial(self._deliver, groups, ending)

    def _deliver(self, groups: list[_Group], ending: list[Sequence]) -> None:
        _store(groups)
        for sequence in ending:
            self._finish(sequence)

    def _score(
        self, spans: list[_Span], width: int, head: Callable[[Tensor, Tensor], None]
    ) -> list[np.ndarray]:
        buffers = self._buffers
        plan = np.concatenate(
            [
                np.array([[x.first_token], [x.slot], [x.start + 1]])
                + np.array([[1], [0], [1]]) * np.arange(x.count)
                for x in spans
            ],
            axis=1,
        )
        turn = max(1, min(len(buffers.logits), _MOST_ENTRIES // width))
        rank = self._platform.rank_tokens if width <= WIDEST_IN_KERNEL else reference.rank_tokens
        results = []
        for first in range(0, plan.shape[1], turn):
            lines = plan[:, first : first + turn]
            index, slots, positions = (upload(line, self._tokens.device) for line in lines)
            logits = buffers.logits[: len(index)]
            entries = self._tokens.new_empty((len(index), width, 3))
            buffers.draw_slots[: len(index)] = slots  # a head may ask whose each row is
            head(torch.index_select(buffers.hidden, 0, index), logits)
            rank(logits, Draws(slots, positions), self._tokens, self._query, entries)
            results.append(download(entries))
        return results


def _store(groups: list[_Group]) -> None:
    for spans, turns in groups:
        entries = np.concatenate(turns)
        for span in spans:
            scores, end = span.sequence.request.prompt_logprobs, span.start + span.count
            assert scores is not None
            scores[span.start : end], entries = entries[: span.count], entries[span.count :]
            span.sequence.max_cached_tokens = end if end < len(scores) else 2**31
