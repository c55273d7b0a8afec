"""The latency suites: `pytest --pyargs stepgraph.benchmarks.suites --stepgraph-model MODEL`."""
