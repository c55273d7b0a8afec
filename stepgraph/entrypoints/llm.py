"""The import path `vllm.entrypoints.llm`."""

from stepgraph.llm import LLM

__all__ = ["LLM"]
