"""Holding an engine in steady decoding, so that parts of a step can be timed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench.workloads import Timer
from stepgraph import LLM, SamplingParams
from stepgraph.runtime.engine.driver import Driver
from stepgraph.runtime.engine.raw_request import RawRequest

LAUNCHES = 20


def decoding(
    llm: LLM, batch: int, context: int = 128, prefix_length: int = 0, **sampling: Any
) -> contextlib.AbstractContextManager[Driver]:
    """Each row has `context` tokens of its own, after a prefix that all share."""
    prompts = Timer(llm, SamplingParams).prompts([context] * batch, prefix_length)
    return decoding_prompts(llm, prompts, **sampling)


@contextlib.contextmanager
def decoding_prompts(
    llm: LLM, prompts: list[dict[str, list[int]]], **sampling: Any
) -> Iterator[Driver]:
    driver = llm.executor.engine.driver
    params = SamplingParams(max_tokens=None, ignore_eos=True, **sampling)
    requests = llm.executor.prepare([RawRequest(prompt, params) for prompt in prompts])
    driver.submit(requests)
    try:
        driver.run_until(lambda: all(x.metrics.first_token_time for x in requests))
        advance(driver, 4)
        yield driver
    finally:
        driver.abort(requests)


def advance(driver: Driver, steps: int) -> None:
    totals = driver.core.output_processor.totals
    goal = totals.generation_tokens + steps * len(driver.core.scheduler.running)
    driver.run_until(lambda: totals.generation_tokens >= goal)


def launched_as_in_a_step(work: Callable[[], None]) -> Callable[[], None]:
    """A function that runs `work` `LAUNCHES` times and waits for it.

    On a GPU it replays a CUDA graph, so that Python's launch overhead is not timed.
    """

    def repeat() -> None:
        for _ in range(LAUNCHES):
            work()

    work()
    if not torch.cuda.is_available():
        return repeat
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        repeat()
    return functools.partial(_replay_and_wait, graph)


def _replay_and_wait(graph: torch.cuda.CUDAGraph) -> None:
    graph.replay()
    torch.cuda.synchronize()
