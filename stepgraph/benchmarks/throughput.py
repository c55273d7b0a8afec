"""The speed of one job of many requests, for `stepgraph bench throughput`."""

import random
from dataclasses import dataclass
from typing import Any

from stepgraph.benchmarks.datasets import Dataset, PromptSource
from stepgraph.benchmarks.engine import BenchmarkEngine
from stepgraph.benchmarks.jobs import BenchmarkRequest, run_job
from stepgraph.lora.request import LoRARequest
from stepgraph.sampling_params import SamplingParams


@dataclass(frozen=True)
class ThroughputCase:
    dataset: Dataset
    params: SamplingParams
    assigns_loras_at_random: bool

    def sample(
        self, engine: BenchmarkEngine, num_prompts: int
    ) -> tuple[list[BenchmarkRequest], list[LoRARequest | None]]:
        """The requests and their adapters. The engine's seed decides the lengths."""
        rng = random.Random(engine.config.seed)
        source = PromptSource(engine.prompts, engine.llm.get_tokenizer)
        requests = self.dataset.sample(source, num_prompts, rng)
        if engine.loras and self.assigns_loras_at_random:
            return requests, [rng.choice(engine.loras) for _ in requests]
        return requests, engine.loras_in_turn(len(requests))

    def run(self, engine: BenchmarkEngine, num_prompts: int) -> dict[str, Any]:
        """The first five keys are those of vLLM's results."""
        requests, loras = self.sample(engine, num_prompts)
        result = run_job(engine, requests, self.params, loras)
        num_tokens = result.num_prompt_tokens + result.num_output_tokens
        return {
            "elapsed_time": result.seconds,
            "num_requests": len(requests),
            "total_num_tokens": num_tokens,
            "requests_per_second": len(requests) / result.seconds,
            "tokens_per_second": num_tokens / result.seconds,
            "output_tokens_per_second": result.num_output_tokens / result.seconds,
            "num_prompt_tokens": result.num_prompt_tokens,
            "num_cached_tokens": result.num_cached_tokens,
            "num_output_tokens": result.num_output_tokens,
        }
