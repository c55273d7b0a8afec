"""One decode step."""

from stepgraph.benchmarks.fixture import LatencyBenchmark


def test_decode(stepgraph_benchmark: LatencyBenchmark, batch_size: int, context: int) -> None:
    stepgraph_benchmark.decode(batch_size, context)
