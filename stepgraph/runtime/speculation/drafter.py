"""What all ways of drafting share."""

import abc
from dataclasses import dataclass

from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.graphs.keys import StepKey
from stepgraph.kernels.batch import SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.engine.feature import Feature, Settle
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.runner.packet import Packet
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.sampling.settings import SamplingState
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.scheduler.scheduler import Step


@dataclass(frozen=True)
class DrafterContext:
    """The parts of an engine that a drafter works with. Before a forward, the buffers are free."""

    platform: Platform
    limits: Limits
    packet: Packet
    state: SlotState
    settings: SamplingState
    buffers: StepBuffers
    graphs: GraphDispatcher
    draft_policy: DraftLengthPolicy


class Drafter(Feature):
    """Before a step that is wider than 1, it writes drafts behind each row's tokens in the state.

    The packet's schedule says how many tokens a row has room for. For fewer, it lowers the count.
    """

    def __init__(self, context: DrafterContext) -> None:
        self._context = context

    def dummy_run(self, largest: StepKey) -> None:
        """Take as much memory as its work on the largest step does. The packet is all padding."""


class DeviceDrafter(Drafter, abc.ABC):
    """Its work is graphs of its own, captured on a real step: running one twice does no harm."""

    def before_forward(self, step: Step, settle: Settle) -> None:
        if step.decode_query_len > 1:
            self._context.graphs.play(self._forward_of(step)._replace(part="draft"), self._draft)

    def warm_up(self) -> None:
        for key in self._context.graphs.policy.forwards():
            if key.decode_query_len > 1:
                self._context.graphs.play(key._replace(part="draft"), self._draft)

    @abc.abstractmethod
    def _draft(self, key: StepKey) -> None: ...

    def _forward_of(self, step: Step) -> StepKey:
        return self._context.graphs.policy.forward_key(*step.shape)
