"""How a feature wires itself into an engine. `assembly/build.py` calls the phases in order."""

import abc
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from stepgraph.config import EngineConfig
from stepgraph.graphs.dispatch import GraphDispatcher
from stepgraph.graphs.keys import StepKey
from stepgraph.models.backbone import Backbone
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.generation_config import GenerationDefaults
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.engine.failures import RequestFailures
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.engine.input_processor import InputContext, InputProcessor
from stepgraph.runtime.engine.modality import Modality
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.request import Request
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.runner.model_compiler import ModelCompiler
from stepgraph.runtime.runner.packet import Packet, SequenceTables
from stepgraph.runtime.runner.runner import Head
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.variants import ModelVariant
from stepgraph.runtime.scheduler.block_store import BlockStore
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stepgraph.runtime.sampling.state import SamplingState
    from stepgraph.runtime.weights.sleep import SleepMode
    from stepgraph.runtime.weights.updates import WeightUpdater

ExplainSections = dict[str, Iterable[tuple[str, ...]]]
"""For `LLM.explain`: by title, lines that start with a name."""


class DraftModel(Protocol):
    """A second model, whose layers keep their keys and values in the target's blocks."""

    @property
    def method(self) -> str: ...

    @property
    def model(self) -> Backbone: ...

    @property
    def config_fields(self) -> dict[str, Any]: ...


@dataclass
class Wiring:
    """What builders ask of the engine, and leave for each other. The defaults are a plain one's."""

    # Set in a builder's constructor.
    draft: DraftModel | None = None
    single_group_reason: str | None = None
    """Why all self-attention layers must share one block table, if they must."""
    hash_lookahead: int = 0
    saves_hidden_states: bool = False
    needs_base_variant: bool = True

    # Set in a later phase.
    variants: list[ModelVariant] = field(default_factory=list)
    scheduler_class: Callable[..., Scheduler] = Scheduler
    draft_policy: DraftLengthPolicy | None = None
    block_store: BlockStore | None = None
    modality: Modality | None = None
    sampling_state: "SamplingState | None" = None
    sleep_mode: "SleepMode | None" = None
    offloaded_tensors: list[Tensor] = field(default_factory=list)
    """Besides the model's weights, those that sleep mode must bring back."""
    scratch_tensors: list[Tensor] = field(default_factory=list)
    """Large ones whose contents sleep mode may discard."""
    allocate_cache: Callable[..., Tensor] | None = None


@dataclass(frozen=True)
class BuildContext:
    """What exists before any weight is read."""

    config: EngineConfig
    plan: Plan
    checkpoint: Checkpoint
    topology: Topology
    model: Backbone
    wiring: Wiring
    failures: RequestFailures
    cleanup: contextlib.ExitStack
    """Its callbacks run when the engine is closed."""

    @property
    def causal_lm(self) -> CausalLM:
        """`model`, for a feature that the plan refuses with an encoder."""
        assert isinstance(self.model, CausalLM)
        return self.model


@dataclass(frozen=True)
class EngineState:
    """What exists once the weights and the step's buffers are on the device."""

    weights: "WeightUpdater"
    budget: MemoryBudget
    cache: KVCache
    tables: SequenceTables
    packet: Packet
    buffers: StepBuffers
    graphs: GraphDispatcher
    compiler: ModelCompiler


class FeatureBuilder:
    """One feature's checks and wiring. Every phase is optional; they run in this order.

    The constructor is the first: it refuses what cannot work, and may change the unloaded model.
    """

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return True

    def __init__(self, context: BuildContext) -> None:
        self.context = context

    def load_weights(self, budget: MemoryBudget) -> None:
        """The model's own weights are loaded."""

    def before_compile(self, state: EngineState) -> None:
        """The last chance to change the model."""

    def compile(self, state: EngineState) -> None:
        """Compile whatever runs beside the model."""

    def make_features(self, state: EngineState) -> list[Feature]:
        """Everything is compiled, and no step has run."""
        return []

    def dummy_run(self, largest: StepKey) -> None:
        """Take as much memory as in the largest step. The KV cache then gets what is left."""

    def explain(self) -> ExplainSections:
        return {}


class TaskBuilder(FeatureBuilder, abc.ABC):
    """What an engine does with the backbone's hidden states: generate or pool. It has one task."""

    def declare_state(
        self,
        memory: SlotMemory,
        tables: SequenceTables,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
    ) -> None:
        """Declare its tables in `memory`, which is allocated next."""

    @abc.abstractmethod
    def make_head(self, state: EngineState) -> Head:
        """The device's work after the forward. `make_features` has been called."""

    @abc.abstractmethod
    def make_input_processor(self, context: InputContext) -> InputProcessor[Any]: ...

    @abc.abstractmethod
    def output_of(self, request: Request) -> Any:
        """What the caller gets for a finished request."""
