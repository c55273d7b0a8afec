"""The import path `vllm.engine.llm_engine`."""

from stepgraph.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
