"""From a call to the first token of a prompt that no cache has seen."""

from stepgraph.benchmarks.fixture import LatencyBenchmark


def test_first_token(stepgraph_benchmark: LatencyBenchmark, context: int) -> None:
    stepgraph_benchmark.first_token(context)
