"""Timing one whole call of `generate`, whose requests have fixed output lengths."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from stepgraph.benchmarks.engine import BenchmarkEngine, UnsupportedCase
from stepgraph.benchmarks.prompts import Prompt
from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import RequestOutput
from stepgraph.sampling_params import SamplingParams


class BenchmarkRequest(NamedTuple):
    prompt: Prompt
    prompt_len: int
    output_len: int


class JobResult(NamedTuple):
    seconds: float
    num_prompt_tokens: int
    num_cached_tokens: int
    """Those of the prompts' tokens that needed no prefill."""
    num_output_tokens: int


def run_job(
    engine: BenchmarkEngine,
    requests: Sequence[BenchmarkRequest],
    params: SamplingParams,
    loras: Sequence[LoRARequest | None] | None = None,
) -> JobResult:
    """Each request gets `params` with its own length. By default they take the adapters in turn."""
    if not engine.plan.limits.generates:
        raise UnsupportedCase("a pooling model generates no tokens")
    longest = max(request.prompt_len + request.output_len for request in requests)
    engine.require_length(longest, "the longest prompt and its output")
    prompts = [request.prompt for request in requests]
    by_length = {
        length: dataclasses.replace(params, max_tokens=length, ignore_eos=True)
        for length in {request.output_len for request in requests}
    }
    all_params = [by_length[request.output_len] for request in requests]
    if loras is None:
        loras = engine.loras_in_turn(len(requests))
    outputs: list[RequestOutput] = []

    def generate() -> None:
        outputs.extend(engine.llm.generate(prompts, all_params, use_tqdm=False, lora_request=loras))

    seconds = engine.seconds(generate)
    for request, output in zip(requests, outputs, strict=True):
        _require_full_length(output, request.output_len)
    return JobResult(
        seconds=seconds,
        num_prompt_tokens=sum(len(output.prompt_token_ids) for output in outputs),
        num_cached_tokens=sum(output.num_cached_tokens for output in outputs),
        num_output_tokens=params.n * sum(request.output_len for request in requests),
    )


def _require_full_length(output: RequestOutput, output_len: int) -> None:
    for completion in output.outputs:
        if len(completion.token_ids) != output_len:
            raise ValueError(
                f"a request ended after {len(completion.token_ids)} of {output_len} tokens "
                f"({completion.stop_reason or completion.finish_reason}), so its time is not valid"
            )
