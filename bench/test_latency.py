"""Latencies of a step and of its parts. A name says how many repeats one timing covers."""

import pytest
import torch

from bench.decoding import advance, decoding, launched_as_in_a_step
from bench.workloads import EVERYTHING, GREEDY, NUCLEUS, Timer
from stepgraph import SamplingParams

SAMPLING = {
    "greedy": GREEDY,
    "temperature": {"temperature": 0.7},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
    "nucleus": NUCLEUS,
    "everything": EVERYTHING,
}


@pytest.mark.parametrize("batch", [1, 32])
def test_ten_decode_steps(benchmark, llm, batch):
    with decoding(llm, batch, **GREEDY) as driver:
        benchmark.pedantic(advance, (driver, 10), rounds=10)


def test_ten_decode_steps_of_32_rows_that_share_1500_tokens(benchmark, llm):
    with decoding(llm, 32, context=16, prefix_length=1500, **GREEDY) as driver:
        benchmark.pedantic(advance, (driver, 10), rounds=5)


def test_first_tokens_of_64_prompts_that_share_1500_tokens(benchmark, llm):
    """The prefix is cached, so that admission is much of the work."""
    prompts = Timer(llm, SamplingParams).prompts([4] * 64, prefix_length=1500)
    arguments = (prompts, SamplingParams(max_tokens=1, **GREEDY))
    benchmark.pedantic(llm.generate, arguments, {"use_tqdm": False}, rounds=5, warmup_rounds=1)


@pytest.mark.parametrize("length", [128, 2000])
def test_first_token(benchmark, llm, length):
    timer = Timer(llm, SamplingParams)
    params = SamplingParams(max_tokens=1, **GREEDY)

    def fresh_arguments():
        return (timer.prompt(length), params), {"use_tqdm": False}

    benchmark.pedantic(llm.generate, setup=fresh_arguments, rounds=5, warmup_rounds=1)


@pytest.mark.parametrize("batch", [1, 64])
def test_twenty_input_preparations(benchmark, llm, batch):
    with decoding(llm, batch, context=16) as driver, driver.exclusive():
        runner = driver.core.runner
        key = runner.graphs.policy.forward_key(batch, batch, decode=True)
        work = launched_as_in_a_step(lambda: runner.prepare_inputs(key))
        benchmark.pedantic(work, rounds=20)


@pytest.mark.parametrize("logits", ["flat", "peaked"])
@pytest.mark.parametrize("sampling", SAMPLING)
def test_twenty_samplings_of_32_rows(benchmark, llm, sampling, logits):
    with decoding(llm, 32, context=16, **SAMPLING[sampling]) as driver, driver.exclusive():
        driver.core.drain()
        buffers = driver.core.runner.buffers
        sampler = driver.core.runner.head.sampler
        values = buffers.logits[:32]
        draws = buffers.sample_rows(32)
        if logits == "flat":  # as random weights give
            values.normal_(0, 0.7)
        else:  # Zipf's law, as trained models roughly follow
            values.copy_(-2 * torch.rand_like(values, dtype=torch.float32).argsort(1).log1p())
        level = sampler.level(list(driver.core.scheduler.running))

        def sample():
            sampler.sample(values, draws, level, buffers.sampled[:32])
            sampler.after_commit(values, draws, level)

        benchmark.pedantic(launched_as_in_a_step(sample), rounds=5)
