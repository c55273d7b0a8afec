"""Holding a batch in steady decoding, so that steps can be timed without prefill."""

import contextlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stepgraph.benchmarks.engine import BenchmarkEngine, UnsupportedCase
from stepgraph.benchmarks.prompts import Prompt
from stepgraph.kernels.host_math import cdiv
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.request import Request
from stepgraph.sampling_params import SamplingParams

_SETTLING_STEPS = 4
"""Untimed steps after the last prefill. They capture the graph, and plan shared prefixes."""
_SPARE_STEPS = 8
"""For steps in flight, and for requests that wait until their shared prefix is cached."""


class DecodeBatch:
    """Requests that all decode. Between calls, no step is in flight."""

    def __init__(self, engine: BenchmarkEngine, requests: Sequence[Request]) -> None:
        self.engine = engine
        self.driver = engine.local_engine.driver
        self.size = len(requests)
        self._requests = requests

    def mean_context(self) -> float:
        scheduler = self.driver.core.scheduler
        return statistics.fmean(scheduler.lengths[list(scheduler.running)].tolist())

    def prefill(self) -> None:
        def has_ended() -> bool:
            all_started = all(x.metrics.first_token_time for x in self._requests)
            return all_started or self._lost_a_request()

        self.driver.submit(self._requests)
        self.driver.run_until(has_ended)
        self.run_steps(_SETTLING_STEPS)

    def run_steps(self, num_steps: int) -> None:
        """The host runs ahead of the device as in any job, and waits for the last step."""
        with self.driver.exclusive():
            self._run(num_steps)
        self._require_whole()

    def step_seconds(self, num_steps: int) -> float:
        """The mean of so many steps."""
        with self.driver.exclusive():
            seconds = self.engine.seconds(lambda: self._run(num_steps))
        self._require_whole()
        return seconds / num_steps

    def _run(self, num_steps: int) -> None:
        core = self.driver.core
        for _ in range(num_steps):
            core.step()
        core.drain()

    def _lost_a_request(self) -> bool:
        return any(x.finished or x.metrics.num_preemptions for x in self._requests)

    def _require_whole(self) -> None:
        if self._lost_a_request() or len(self.driver.core.scheduler.running) != self.size:
            raise _not_together(self.size)


@contextlib.contextmanager
def decoding(
    engine: BenchmarkEngine, prompts: Sequence[Prompt], num_steps: int, **sampling: Any
) -> Iterator[DecodeBatch]:
    """Prefill the prompts, with room for `num_steps` more steps. They are aborted afterwards."""
    driver = engine.local_engine.driver
    params = _params_with_room(engine, prompts, num_steps, sampling)
    loras = engine.loras_in_turn(len(prompts))
    raw = [RawRequest(x, params, lora=lora) for x, lora in zip(prompts, loras, strict=True)]
    requests = engine.llm.executor.prepare(raw)
    batch = DecodeBatch(engine, requests)
    try:
        batch.prefill()
        yield batch
    finally:
        driver.abort(requests)


def step_seconds_across_ranks(
    engine: BenchmarkEngine, prompts: Sequence[Prompt], num_steps: int, **sampling: Any
) -> float:
    """For an engine whose steps this process cannot run: the time between one request's tokens.

    That request is the shortest, so it starts last and ends first, and all others decode beside it.
    """
    params = _params_with_room(engine, prompts, num_steps, sampling)
    shortest = _fixed_length(1 + num_steps, sampling)
    outputs = engine.llm.generate(
        prompts,
        [params] * (len(prompts) - 1) + [shortest],
        use_tqdm=False,
        lora_request=engine.loras_in_turn(len(prompts)),
    )
    metrics: list[Any] = [output.metrics for output in outputs]
    start = metrics[-1].first_token_time
    end = metrics[-1].finished_time
    for other in metrics:
        if other.num_preemptions or other.first_token_time > end or other.finished_time < start:
            raise _not_together(len(prompts))
    return (end - start) / num_steps


def _params_with_room(
    engine: BenchmarkEngine, prompts: Sequence[Prompt], num_steps: int, sampling: Mapping[str, Any]
) -> SamplingParams:
    limits = engine.plan.limits
    batch_size = len(prompts)
    max_num_seqs = engine.llm.executor.info.max_num_seqs
    if not limits.generates:
        raise UnsupportedCase("a pooling model has no decode step")
    if batch_size > max_num_seqs:
        raise UnsupportedCase(f"a batch of {batch_size} is more than max_num_seqs={max_num_seqs}")

    # The first requests decode while the last ones are prefilled.
    lengths = [len(prompt["prompt_token_ids"]) for prompt in prompts]
    prefill_budget = limits.max_num_batched_tokens - min(batch_size, limits.max_num_seqs) + 1
    prefill_steps = cdiv(sum(lengths), prefill_budget)
    if not limits.chunked_prefill:
        prefill_steps = batch_size
    needed = (num_steps + _SETTLING_STEPS + _SPARE_STEPS) * limits.verify_query_len
    engine.require_length(max(lengths) + needed, "the context and the steps")
    return _fixed_length(needed + prefill_steps, sampling)


def _fixed_length(max_tokens: int, sampling: Mapping[str, Any]) -> SamplingParams:
    for name in ("n", "max_tokens", "ignore_eos"):
        if name in sampling:
            raise ValueError(f"{name} cannot be set for a decode step; leave it out")
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling)


def _not_together(batch_size: int) -> UnsupportedCase:
    return UnsupportedCase(
        f"the {batch_size} requests did not keep decoding together: the KV cache, max_model_len "
        "or max_loras is too small for them, or one reached a stop"
    )
