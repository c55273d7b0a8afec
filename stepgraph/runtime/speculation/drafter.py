"""The base classes of all drafters."""

import abc
from dataclasses import dataclass
from typing import ClassVar

from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.runner.packet import Packet
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.sampling.state import SamplingState
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step


@dataclass(frozen=True)
class DrafterContext:
    """The parts of an engine that a drafter uses. It may overwrite `buffers` before a forward."""

    platform: Platform
    limits: Limits
    packet: Packet
    state: SlotState
    settings: SamplingState
    buffers: StepBuffers
    graphs: GraphDispatcher
    draft_policy: DraftLengthPolicy


class Drafter(Feature):
    """Before a verify step, writes drafts after each row's last token in `state.tokens`.

    The packet's schedule has the query length that each row has room for. A drafter with fewer
    drafts lowers it.
    """

    def __init__(self, context: DrafterContext) -> None:
        self._context = context

    def dummy_run(self, largest: StepKey) -> None:
        """For memory profiling: do the work of the largest step. The packet is all padding."""


class DeviceDrafter(Drafter, abc.ABC):
    """Drafts on the device: in a verify step's own CUDA graph, or else in one before it.

    A graph may be captured during a real step, so running `draft` twice must do no harm.
    """

    joins_step: ClassVar[bool] = True
    """Whether it is the runner's `StepDrafting`."""
    is_in_step = False

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        if step.decode_query_len > 1 and not self.is_in_step:
            key = self._forward_key(step)._replace(part="draft")
            self._context.graphs.replay_or_run(key, self.draft)

    def warm_up(self) -> None:
        for key in self._context.graphs.policy.forward_keys():
            if key.decode_query_len > 1:
                self._context.graphs.replay_or_run(key._replace(part="draft"), self.draft)

    @abc.abstractmethod
    def draft(self, key: StepKey) -> None:
        """Queue the work that writes the drafts for a verify step of this shape."""

    def after_verify(self, key: StepKey) -> None:
        """Queue the work that follows a verify step of this shape."""

    def _forward_key(self, step: Step) -> StepKey:
        shares_prefixes = step.prefix_plan is not None
        return self._context.graphs.policy.forward_key(*step.shape, shares_prefixes)
