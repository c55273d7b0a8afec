"""The arguments of `LLM`, checked. Each group of them has a file, and engine.py joins them."""

from stepgraph.config.compilation import CompilationConfig, CompilationMode, CUDAGraphMode
from stepgraph.config.engine import EngineConfig as EngineConfig  # exported, but not public
from stepgraph.config.eplb import EPLBConfig
from stepgraph.config.kv_transfer import KVTransferConfig
from stepgraph.config.pooling import PoolerConfig
from stepgraph.config.sampling import ReasoningConfig
from stepgraph.config.speculation import SpeculativeConfig

__all__ = [
    "CUDAGraphMode",
    "CompilationConfig",
    "CompilationMode",
    "EPLBConfig",
    "KVTransferConfig",
    "PoolerConfig",
    "ReasoningConfig",
    "SpeculativeConfig",
]
