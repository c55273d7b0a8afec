"""A built engine: what an executor holds."""

import contextlib
from dataclasses import dataclass
from typing import Any, TypeVar

from stepgraph.compile.compiler import CompiledModel
from stepgraph.config import EngineConfig
from stepgraph.models.backbone import Backbone
from stepgraph.models.loading.generation_config import GenerationDefaults
from stepgraph.runtime.assembly.controls import Controls
from stepgraph.runtime.builder import FeatureBuilder, TaskBuilder
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.engine.core import EngineCore
from stepgraph.runtime.engine.driver import Driver
from stepgraph.runtime.engine.input_processor import InputProcessor
from stepgraph.runtime.engine.modality import Modality
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.text.tokenizer import Tokenizer

_Feature = TypeVar("_Feature")


@dataclass(frozen=True)
class Engine:
    """Owns everything that one rank runs on. Dropping it, after `cleanup`, frees the memory."""

    # A request passes through these, in this order.
    input_processor: InputProcessor[Any]
    driver: Driver
    core: EngineCore
    task: TaskBuilder  # its `output_of` builds a finished request's output

    controls: Controls
    config: EngineConfig
    plan: Plan
    topology: Topology
    model: Backbone
    cache: KVCache
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    modality: Modality | None
    cleanup: contextlib.ExitStack

    # For `LLM.explain`.
    builders: list[FeatureBuilder]
    compiled: CompiledModel
    budget: MemoryBudget
    startup_seconds: dict[str, float]
    why_not_cached: list[str]

    def features_of(self, kind: type[_Feature]) -> list[_Feature]:
        return [feature for feature in self.core.features if isinstance(feature, kind)]
