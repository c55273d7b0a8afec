"""Holding an engine in steady decoding, so that parts of a step can be timed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench.workloads import Timer
from stepgraph import LLM, SamplingParams
from stepgraph.runtime.engine.core import Engine

LAUNCHES = 20


@contextlib.contextmanager
def decoding(llm: LLM, batch: int, context: int = 128, **sampling: Any) -> Iterator[Engine]:
    engine = llm._parts.engine
    timer = Timer(llm, SamplingParams)
    params = SamplingParams(max_tokens=None, ignore_eos=True, **sampling)
    requests = llm._requests([timer.prompt(context) for _ in range(batch)], params)
    engine.submit(requests)
    try:
        engine.run_until(lambda: requests[-1].metrics.first_token_time)
        advance(engine, 4)
        yield engine
    finally:
        engine.abort(requests)


def advance(engine: Engine, steps: int) -> None:
    totals = engine.progress.totals
    goal = totals.generation_tokens + steps * len(engine.scheduler.running)
    engine.run_until(lambda: totals.generation_tokens >= goal)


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
