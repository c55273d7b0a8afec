"""The import path `vllm.engine.async_llm_engine`."""

from stepgraph.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
