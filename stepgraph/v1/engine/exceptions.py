"""The import path `vllm.v1.engine.exceptions`."""

from stepgraph.async_llm import EngineDeadError

__all__ = ["EngineDeadError"]
