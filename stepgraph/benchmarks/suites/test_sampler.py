"""The sampler of one step, without the model."""

from typing import Any

import pytest

from stepgraph.benchmarks.fixture import LatencyBenchmark
from stepgraph.benchmarks.step_parts import LOGITS

_TOP_K_TOP_P = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 0.7},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
    "top_k_top_p": _TOP_K_TOP_P,
    "everything": _TOP_K_TOP_P | {"seed": 1, "logprobs": 5, "repetition_penalty": 1.1},
}


@pytest.mark.parametrize("logits", LOGITS)
@pytest.mark.parametrize("sampling", _SAMPLING)
def test_sampler(
    stepgraph_benchmark: LatencyBenchmark, batch_size: int, sampling: str, logits: str
) -> None:
    stepgraph_benchmark.sampler(batch_size, logits=logits, **_SAMPLING[sampling])
