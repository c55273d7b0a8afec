"""An engine in a published shape, on weights that need no checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

from bench.harness.checkpoints import SHAPES
from bench.harness.workloads import ENGINE_OPTIONS
from stepgraph import LLM
from stepgraph.benchmarks.engine import BenchmarkEngine
from stepgraph.config import EngineConfig


def dummy_llm(shape: str, **options: Any) -> LLM:
    return LLM(**_arguments(shape, options))


@contextlib.contextmanager
def dummy_engine(shape: str, **options: Any) -> Iterator[BenchmarkEngine]:
    """For the code in `stepgraph.benchmarks`."""
    config = EngineConfig.from_arguments(_arguments(shape, options))
    with LLM(**vars(config)) as llm:
        yield BenchmarkEngine(llm, config)


def _arguments(shape: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"model": SHAPES / shape, "load_format": "dummy"} | ENGINE_OPTIONS | options
