"""Batches whose prompts differ only in their last few tokens."""

from stepgraph.benchmarks.fixture import LatencyBenchmark

_OWN_TOKENS = 16


def test_shared_prefix_decode(
    stepgraph_benchmark: LatencyBenchmark, batch_size: int, prefix_len: int
) -> None:
    stepgraph_benchmark.decode(batch_size, prefix_len + _OWN_TOKENS, prefix_len=prefix_len)


def test_shared_prefix_first_token(
    stepgraph_benchmark: LatencyBenchmark, batch_size: int, prefix_len: int
) -> None:
    """The prefix is cached, so admitting the requests is much of the work."""
    prompt_len = prefix_len + _OWN_TOKENS
    stepgraph_benchmark.first_token(prompt_len, batch_size=batch_size, prefix_len=prefix_len)
