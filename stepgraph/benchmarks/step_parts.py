"""Timing the sampler and input preparation alone, on the buffers of a batch that decodes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stepgraph.benchmarks.decode import DecodeBatch, decoding
from stepgraph.benchmarks.engine import BenchmarkEngine, UnsupportedCase
from stepgraph.config import checks
from stepgraph.runtime.generation.head import GenerationHead

LAUNCHES = 20
"""Of the work, in one replay of its CUDA graph."""
LOGITS = ("flat", "peaked")
_CONTEXT = 16


@contextlib.contextmanager
def input_preparation_timer(
    engine: BenchmarkEngine, batch_size: int
) -> Iterator[Callable[[], float]]:
    """Yields a function that gives the seconds of building one decode step's inputs."""
    with _paused_batch(engine, batch_size) as batch:
        runner = batch.driver.core.runner
        key = runner.graphs.policy.forward_key(batch_size, batch_size, decode=True)
        yield _timer(engine, lambda: runner.prepare_inputs(key))


@contextlib.contextmanager
def sampler_timer(
    engine: BenchmarkEngine, batch_size: int, logits: str, **sampling: Any
) -> Iterator[Callable[[], float]]:
    """Yields a function that gives the seconds of sampling one step's tokens.

    "flat" logits are what random weights give. "peaked" ones follow Zipf's law, as a trained
    model's roughly do. Top-p's time depends on which.
    """
    checks.choice("logits", logits, LOGITS)
    with _paused_batch(engine, batch_size, **sampling) as batch:
        core = batch.driver.core
        head = core.runner.head
        assert isinstance(head, GenerationHead)
        buffers = core.runner.buffers
        values = buffers.logits[:batch_size]
        sample_rows = buffers.sample_rows(batch_size)
        sampled = buffers.sampled[:batch_size]
        level = head.sampler.level(np.array(list(core.scheduler.running)))
        _fill_logits(values, logits, engine.config.seed)

        def sample() -> None:
            head.sampler.sample(values, sample_rows, level, sampled)
            head.sampler.after_commit(values, sample_rows, level)

        yield _timer(engine, sample)


def captured(work: Callable[[], object]) -> Callable[[], None]:
    """A function that replays `LAUNCHES` runs of `work` as a CUDA graph, and waits for them."""
    work()  # kernels cannot be compiled during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAUNCHES):
            work()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


@contextlib.contextmanager
def _paused_batch(
    engine: BenchmarkEngine, batch_size: int, **sampling: Any
) -> Iterator[DecodeBatch]:
    if engine.config.speculative_config:
        raise UnsupportedCase("the parts of a step cannot be timed alone with speculative_config")
    prompts = engine.prompts.batch([_CONTEXT] * batch_size)
    with decoding(engine, prompts, 0, **sampling) as batch, batch.driver.exclusive():
        yield batch


def _timer(engine: BenchmarkEngine, work: Callable[[], object]) -> Callable[[], float]:
    """Where a step is a CUDA graph, Python's launch overhead is no part of its time."""
    if engine.plan.device.type != "cuda" or not engine.plan.graphs.sizes:
        return lambda: engine.seconds(work)
    replay = captured(work)
    return lambda: engine.seconds(replay) / LAUNCHES


def _fill_logits(values: torch.Tensor, kind: str, seed: int) -> None:
    generator = torch.Generator(values.device).manual_seed(seed)
    if kind == "flat":
        values.normal_(0, 0.7, generator=generator)
    else:
        ranks = torch.rand(values.shape, device=values.device, generator=generator).argsort(1)
        values.copy_(-2 * ranks.log1p())
