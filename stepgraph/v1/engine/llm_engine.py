"""The import path `vllm.v1.engine.llm_engine`."""

from stepgraph.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
