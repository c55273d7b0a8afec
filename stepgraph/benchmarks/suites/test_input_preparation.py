"""Building one step's inputs on the device."""

from stepgraph.benchmarks.fixture import LatencyBenchmark


def test_input_preparation(stepgraph_benchmark: LatencyBenchmark, batch_size: int) -> None:
    stepgraph_benchmark.input_preparation(batch_size)
