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
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.moe.expert_parallel import ExpertExchange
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
from stepgraph.runtime.runner.runner import Head, StepDrafting
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.variants import ModelVariant
from stepgraph.runtime.scheduler.draft_length import DraftLengthPolicy
from stepgraph.runtime.scheduler.kv_connector import KVConnectorScheduler
from stepgraph.runtime.scheduler.prefill_gate import PrefillGate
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
    def plan(self) -> Plan: ...

    @property
    def config_fields(self) -> dict[str, Any]: ...


@dataclass
class Wiring:
    """What builders ask of the engine or leave for each other. The defaults ask for nothing."""

    # Set in a builder's constructor.
    draft: DraftModel | None = None
    """Its layers join the KV cache, and a KV connector's keys cover it."""
    single_group_reason: str | None = None
    """Why all self-attention layers must share one block table, if they must."""
    hash_lookahead: int = 0
    """See `KVCacheConfig`."""
    has_recurrent_state: bool = False
    """Whether the model has recurrent layers, on any rank."""
    saves_hidden_states: bool = False
    """Whether every step must leave its hidden states in `StepBuffers.hidden`."""
    needs_base_variant: bool = True
    """False if every step runs another variant, so that the plain model need not be compiled."""
    expert_exchange: ExpertExchange | None = None
    step_buffer_bytes: dict[str, int] = field(default_factory=dict)
    """By purpose: memory that grows with a step's tokens, and that the profile would not see."""

    # Set in a later phase, for the runner, the scheduler and the input processor.
    variants: list[ModelVariant] = field(default_factory=list)
    scheduler_class: Callable[..., Scheduler] = Scheduler
    """LongRoPE and encoders substitute a subclass."""
    draft_policy: DraftLengthPolicy | None = None
    drafting: StepDrafting | None = None
    kv_connector: KVConnectorScheduler | None = None
    prefill_gate: PrefillGate | None = None
    input_builders: list[Callable[[Batch], None]] = field(default_factory=list)
    """See `ModelRunner`."""
    step_hooks: list[Callable[[], None]] = field(default_factory=list)
    """See `ModelRunner`."""
    split_forward: Callable[[StepKey, Tensor, Batch], Tensor] | None = None
    """See `ModelRunner`."""
    modality: Modality | None = None

    sampling_state: "SamplingState | None" = None
    """From the sampler, for a drafter that samples with the same temperatures and seeds."""

    # For sleep mode, and from it.
    offloaded_tensors: list[Tensor] = field(default_factory=list)
    """Besides the model's weights, those that it must bring back."""
    scratch_tensors: list[Tensor] = field(default_factory=list)
    """Large ones whose contents it may discard."""
    sleep_mode: "SleepMode | None" = None
    allocate_cache: Callable[..., Tensor] | None = None
    """Replaces `torch.empty` for the KV cache's tensors."""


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
    is_joining: bool = False
    """Elastic scaling adds this rank, and it cannot reach other replicas while it is built."""

    @property
    def causal_lm(self) -> CausalLM:
        """`model`, for a feature that the plan refuses with an encoder."""
        assert isinstance(self.model, CausalLM)
        return self.model


@dataclass(frozen=True)
class DeviceResources:
    """What exists once the weights and the step's buffers are on the device."""

    weight_updater: "WeightUpdater"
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
        """The model's own weights are loaded, unless the plan `compiles_while_loading`."""

    def declare_tables(self, memory: SlotMemory) -> None:
        """Declare its state for each slot in `memory`, which is allocated next."""

    def inspect_model(self, resources: DeviceResources) -> None:
        """The model can run, and no builder has changed it since it was loaded."""

    def before_compile(self, resources: DeviceResources) -> None:
        """The last chance to change the model."""

    def compile(self, resources: DeviceResources) -> None:
        """Compile whatever runs beside the model."""

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        """Everything is compiled, and no step has run."""
        return []

    def dummy_run(self, largest: StepKey) -> None:
        """Take as much memory as in the largest step. The KV cache then gets what is left."""

    def explain(self) -> ExplainSections:
        return {}

    def make_request_checks(self) -> list[Feature]:
        """For `RequestChecker`, in place of all phases above: features to call only `check` on.

        A feature whose `check` may refuse a request must be here. The model has no weights.
        """
        return []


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
    def make_head(self, resources: DeviceResources) -> Head:
        """The device's work after the forward. `make_features` has been called."""

    @abc.abstractmethod
    def make_input_processor(self, context: InputContext) -> InputProcessor[Any]: ...

    @abc.abstractmethod
    def output_of(self, request: Request) -> Any:
        """What the caller gets for a finished request."""
