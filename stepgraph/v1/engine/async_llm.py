"""The import path `vllm.v1.engine.async_llm`."""

from stepgraph.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
