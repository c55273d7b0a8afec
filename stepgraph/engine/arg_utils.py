"""The import path `vllm.engine.arg_utils`."""

from stepgraph.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
