"""Running TRL's colocated rollouts on stepgraph. Call `install()` before you build the trainer."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from stepgraph.llm import LLM
from stepgraph.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = ["install"]

_GENERATION = "trl.generation.vllm_generation"


def install() -> None:
    """From now on, `use_vllm=True` with `vllm_mode="colocate"` means stepgraph in this process."""
    importlib.import_module(_GENERATION)
    for name, module in list(sys.modules.items()):
        if _may_start_vllm(name):
            _patch(module)
    if not any(isinstance(finder, _PatchingFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _PatchingFinder())


def _may_start_vllm(module_name: str) -> bool:
    is_trainer = module_name.startswith("trl.") and module_name.endswith("_trainer")
    return is_trainer or module_name == _GENERATION


def _patch(module: ModuleType) -> None:
    """Only once it has been imported: a module that is told of vLLM earlier imports it."""
    if "is_vllm_available" in vars(module):
        vars(module).update(
            is_vllm_available=_is_available,
            LLM=_ColocatedLLM,
            SamplingParams=SamplingParams,
            StructuredOutputsParams=StructuredOutputsParams,
        )


def _is_available(min_version: str | None = None) -> bool:
    """TRL asks for a version before it uses what only a newer vLLM has."""
    return min_version is None


class _PatchingFinder:
    """For the trainers that are imported after `install`. TRL imports each on first use."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _may_start_vllm(name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patch(module)


class _ColocatedLLM(LLM):
    def __init__(self, model: str, **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self.warmup()  # later, the trainer may hold the memory that graphs need
