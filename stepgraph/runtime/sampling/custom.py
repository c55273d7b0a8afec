"""Running a user's `LogitsProcessor` as a stage of the sampler."""

import logging
from typing import Any

import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.graphs.capture import RetryCapture
from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.eager import outside_graphs
from stepgraph.logits_processors import LogitsProcessor, Rows
from stepgraph.runtime.engine.failures import RequestFailures
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import CUSTOM, SamplerStage
from stepgraph.runtime.scheduler.step import Step

logger = logging.getLogger("stepgraph")


class CustomStage(SamplerStage):
    """Owns one processor and the slots that use it. Its exceptions end only their requests."""

    level = CUSTOM

    def __init__(
        self,
        processor_class: Any,
        memory: SlotMemory,
        tables: SequenceTables,
        limits: Limits,
        device: torch.device,
        failures: RequestFailures,
        is_one_rank: bool,
    ) -> None:
        if isinstance(processor_class, str):
            processor_class = checks.imported("logits_processors", processor_class)
        if not (isinstance(processor_class, type) and issubclass(processor_class, LogitsProcessor)):
            expected = "a subclass of LogitsProcessor"
            checks.refuse("an entry of logits_processors", expected, processor_class)
        self._processor = processor_class(limits.max_num_seqs, limits.vocab_size, device)
        self._name = processor_class.__name__
        self._tables = tables
        self._failures = failures
        failures.expect_failures()
        self._is_active = memory.table()
        self._requests: dict[int, Request] = {}  # by slot, those that use it
        # A capture that failed on one of several ranks would repeat its collectives there alone.
        self._runs_in_graphs = self._processor.capturable and is_one_rank
        self._is_in_step = False
        self._error: Exception | None = None  # of this step's `apply`

    def wanted_by(self, request: Request) -> bool:
        return request.feature_state[self]

    def check(self, request: Request) -> None:
        request.feature_state[self] = bool(self._processor.wanted_by(request.params))

    def admit(self, sequence: Sequence) -> None:
        request = sequence.request
        if self.wanted_by(request):
            try:
                self._processor.admit(sequence.slot, request.params)
            except Exception as error:
                self._failures.record([request], f"{self._name}.admit", error)
            else:
                self._requests[sequence.slot] = request
        self._is_active.set(sequence.slot, sequence.slot in self._requests)

    def release(self, slot: int) -> None:
        self._requests.pop(slot, None)

    def on_cache_reset(self) -> None:
        self._is_in_step = False  # an exception may have cut one short

    def before_step(self, step: Step) -> None:
        self._is_in_step = True
        self._error = None

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        if self._runs_in_graphs:
            self._process(logits, draws.slots, draws.positions)
        else:
            outside_graphs(self._process)(logits, draws.slots, draws.positions)

    def after_step(self, step: Step) -> None:
        self._is_in_step = False
        if self._error is None:
            return
        slots = [x for x in step.slots[step.is_sampling].tolist() if x in self._requests]
        if slots:
            requests = [self._requests.pop(slot) for slot in slots]
            self._failures.record(requests, f"{self._name}.apply", self._error)
            # They stay in the steps that run ahead, where they must not make it raise again.
            self._is_active.data[slots] = 0
        self._error = None

    def _process(self, logits: Tensor, slots: Tensor, positions: Tensor) -> None:
        history = self._tables.history
        valid_slots = slots.clamp(min=0).long()
        rows = Rows(
            slots=valid_slots,
            active=(slots >= 0) & (self._is_active.data[valid_slots] != 0),
            lengths=positions,
            prompt_lengths=history.prompt_length[valid_slots],
            tokens=history.tokens,
        )
        is_being_captured = logits.is_cuda and torch.cuda.is_current_stream_capturing()
        try:
            self._processor.apply(logits, rows)
        except Exception as error:
            if not self._is_in_step:  # the start-up or a warm-up, whose caller wants to know
                raise
            self._error = error
            if self._runs_in_graphs:
                # A graph would replay the unfinished call for later requests, without any error.
                self._runs_in_graphs = False
                logger.warning("%s.apply raised %r, and now runs between graphs", self._name, error)
            if is_being_captured:
                raise RetryCapture from error
