"""stepgraph: an LLM inference runtime in which a whole step is one CUDA graph.

Names load on first use, so importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stepgraph.config import CompilationConfig, CompilationMode, CUDAGraphMode
from stepgraph.counters import compilation_counter
from stepgraph.inputs import TextPrompt, TokensPrompt
from stepgraph.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from stepgraph.llm import LLM
    from stepgraph.outputs import CompletionOutput, Logprob, RequestOutput

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CUDAGraphMode",
    "CompilationConfig",
    "CompilationMode",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "compilation_counter",
]

_HOMES = {
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepgraph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stepgraph.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
