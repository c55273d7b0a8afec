"""New processes. This file runs last, because it closes the engine that the others share."""

import subprocess
import sys
from typing import Any

import pytest

from stepgraph.benchmarks.fixture import LatencyBenchmark

_WITHOUT_A_MODEL = {"import": ["-c", "import stepgraph"], "help": ["-m", "stepgraph", "--help"]}


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_startup(stepgraph_benchmark: LatencyBenchmark, cache: str) -> None:
    stepgraph_benchmark.startup(cold=cache == "cold")


@pytest.mark.parametrize("command", _WITHOUT_A_MODEL)
def test_startup_without_a_model(benchmark: Any, command: str) -> None:
    benchmark(subprocess.check_output, [sys.executable, *_WITHOUT_A_MODEL[command]])
