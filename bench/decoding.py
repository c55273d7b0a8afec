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


@contextlib.contextmanager
def decoding(llm: LLM, batch: int, context: int = 128, **sampling: Any) -> Iterator[Driver]:
    driver = llm.executor.engine.driver
    timer = Timer(llm, SamplingParams)
    params = SamplingParams(max_tokens=None, ignore_eos=True, **sampling)
    requests = llm.executor.prepare(
        [RawRequest(timer.prompt(context), params) for _ in range(batch)]
    )
    driver.submit(requests)
    try:
        driver.run_until(lambda: requests[-1].metrics.first_token_time)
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
