"""An engine in a published shape, on weights that need no checkpoint."""

from typing import Any

from bench.checkpoints import SHAPES
from bench.workloads import ENGINE_OPTIONS
from stepgraph import LLM


def dummy_llm(shape: str, **options: Any) -> LLM:
    return LLM(SHAPES / shape, load_format="dummy", **ENGINE_OPTIONS | options)
