"""The time of one batch from its prompts to its last token, for `stepgraph bench latency`."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import trange

from stepgraph.benchmarks.engine import BenchmarkEngine
from stepgraph.benchmarks.floor import decode_step_bytes, kv_cache_bytes
from stepgraph.benchmarks.jobs import BenchmarkRequest, run_job
from stepgraph.sampling_params import SamplingParams

_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(frozen=True)
class LatencyCase:
    batch_size: int
    input_len: int
    output_len: int
    params: SamplingParams

    def run(self, engine: BenchmarkEngine) -> float:
        """The seconds of one batch of new prompts."""
        prompts = engine.prompts.batch([self.input_len] * self.batch_size)
        requests = [BenchmarkRequest(x, self.input_len, self.output_len) for x in prompts]
        return run_job(engine, requests, self.params).seconds

    def floor_bytes(self, engine: BenchmarkEngine) -> int:
        """Prefill reads the weights at least once, and gives the first token."""
        step = decode_step_bytes(engine.llm, self.batch_size * self.params.n, self.input_len)
        total = self.output_len * step.weights + (self.output_len - 1) * step.recurrent_state
        for context in range(self.input_len + 1, self.input_len + self.output_len):
            # The completions of one prompt may share its keys and values.
            per_prompt = kv_cache_bytes(engine.llm, self.params.n, context, self.input_len)
            total += self.batch_size * per_prompt
        return total


def measure_latency(
    engine: BenchmarkEngine, case: LatencyCase, num_iters_warmup: int, num_iters: int
) -> dict[str, Any]:
    """The first three keys are those of vLLM's results."""
    for _ in trange(num_iters_warmup, desc="Warming up", leave=False):
        case.run(engine)
    latencies = [case.run(engine) for _ in trange(num_iters, desc="Timing", leave=False)]
    mean = statistics.fmean(latencies)
    results = {
        "avg_latency": mean,
        "latencies": latencies,
        "percentiles": {str(x): float(np.percentile(latencies, x)) for x in _PERCENTILES},
    }
    if engine.has_floor:
        results |= engine.floor_report(case.floor_bytes(engine), mean)
    return results
