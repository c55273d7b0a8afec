"""stepgraph: an LLM inference runtime in which a whole step is one CUDA graph.

Names load on first use, so importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stepgraph.compile.counters import compilation_counter
from stepgraph.config import (
    CompilationConfig,
    CompilationMode,
    CUDAGraphMode,
    KVTransferConfig,
    ReasoningConfig,
    SpeculativeConfig,
)
from stepgraph.inputs import EmbedsPrompt, PromptType, TextPrompt, TokensPrompt
from stepgraph.lora.request import LoRARequest
from stepgraph.pooling_params import PoolingParams
from stepgraph.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from stepgraph.async_llm import AsyncLLM, AsyncLLMEngine
    from stepgraph.engine_args import AsyncEngineArgs, EngineArgs
    from stepgraph.kernels.eager import eager
    from stepgraph.kernels.platforms import Platform, register_platform
    from stepgraph.llm import LLM
    from stepgraph.llm_engine import LLMEngine
    from stepgraph.logits_processors import LogitsProcessor, NoRepeatNGram
    from stepgraph.models.registry import register_model
    from stepgraph.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from stepgraph.proposers import Proposer
    from stepgraph.runtime.text.stream import TextStream
    from stepgraph.transcription.outputs import Segment, Transcription

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchParams",
    "CUDAGraphMode",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompilationConfig",
    "CompilationMode",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "KVTransferConfig",
    "LLMEngine",
    "LoRARequest",
    "LogitsProcessor",
    "Logprob",
    "NoRepeatNGram",
    "Platform",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "Proposer",
    "ReasoningConfig",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Segment",
    "SpeculativeConfig",
    "StructuredOutputsParams",
    "TextPrompt",
    "TextStream",
    "TokensPrompt",
    "Transcription",
    "compilation_counter",
    "eager",
    "register_model",
    "register_platform",
]

_LAZY_MODULES = {
    "LLM": "llm",
    "LLMEngine": "llm_engine",
    "AsyncLLM": "async_llm",
    "AsyncLLMEngine": "async_llm",
    "EngineArgs": "engine_args",
    "AsyncEngineArgs": "engine_args",
    "CompletionOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "ClassificationOutput": "outputs",
    "ClassificationRequestOutput": "outputs",
    "PoolingOutput": "outputs",
    "PoolingRequestOutput": "outputs",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "TextStream": "runtime.text.stream",
    "Segment": "transcription.outputs",
    "Transcription": "transcription.outputs",
    "LogitsProcessor": "logits_processors",
    "NoRepeatNGram": "logits_processors",
    "Proposer": "proposers",
    "Platform": "kernels.platforms",
    "register_platform": "kernels.platforms",
    "eager": "kernels.eager",
    "register_model": "models.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'stepgraph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stepgraph.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
