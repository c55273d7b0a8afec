"""Batching, caching, preemption and interruptions change no result."""

import gc
import itertools
import os
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from stepgraph import SamplingParams
from tests.checkpoints import EOS, logprob_errors
from tests.engines import (
    complete,
    engine_of,
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    run_ahead,
    sampled,
    small_llm,
    tokens_of,
)

PROMPTS = prompts_of(5, 90, 16, 41, 1, 130, 17, 64, 33, 8)
SEEDED = [sampled(10 + 3 * index, seed=index) for index in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def alone(shared_llm):
    return [complete(shared_llm, *pair).token_ids for pair in zip(PROMPTS, SEEDED, strict=True)]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_num_batched_tokens": 9},
        {"max_num_seqs": 1},
        {"block_size": 5, "enable_prefix_caching": False},
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 256},
    ],
    ids=str,
)
def test_a_batch_equals_its_requests_run_alone(tiny, alone, arguments):
    with small_llm(tiny, **arguments) as llm:
        assert tokens_of(run(llm, PROMPTS, SEEDED)) == alone


@pytest.mark.parametrize("depth", [1, 3])
def test_preemption_changes_nothing_however_far_ahead_the_host_runs(tiny, alone, depth):
    with small_llm(tiny, block_size=4, num_gpu_blocks_override=42) as llm:
        run_ahead(llm, depth)
        assert tokens_of(run(llm, PROMPTS, SEEDED)) == alone
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "kv_cache_usage_perc") == 0


def test_a_shared_prefix_is_reused_and_right(llm, tiny):
    first, second = (PROMPTS[1]["prompt_token_ids"] + tail for tail in ([7], [8, 9]))
    assert run(llm, {"prompt_token_ids": first}, greedy())[0].num_cached_tokens == 0
    (hit,) = run(llm, {"prompt_token_ids": second}, greedy(logprobs=1))
    assert hit.num_cached_tokens == 80
    assert logprob_errors(tiny, hit).max() < 1e-3
    (salted,) = run(llm, {"prompt_token_ids": second, "cache_salt": "mine"}, greedy())
    assert salted.num_cached_tokens == 0
    llm.reset_prefix_cache()
    assert run(llm, {"prompt_token_ids": first}, greedy())[0].num_cached_tokens == 0


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (32, 16)])
def test_a_prompt_of_whole_blocks_computes_its_last_token_again(llm, length, cached):
    first, second = (run(llm, prompts_of(length), greedy())[0] for _ in range(2))
    assert second.num_cached_tokens == cached
    assert first.outputs == second.outputs


def test_a_lower_priority_runs_first(tiny):
    with small_llm(tiny, max_num_seqs=1) as llm:
        outputs = run(llm, prompts_of(3, 4, 5), greedy(2), priority=[5, -1, 2])
    assert np.argsort([x.metrics.finished_time for x in outputs]).tolist() == [1, 2, 0]


def test_the_end_of_the_context(tiny):
    sizes = {"mode": 0, "cudagraph_capture_sizes": [256]}
    with small_llm(
        tiny, max_model_len=64, max_num_batched_tokens=256, compilation_config=sizes
    ) as llm:
        with pytest.raises(ValueError, match="64 tokens, which leaves no room"):
            llm.generate(prompts_of(64))
        outputs = run(llm, prompts_of(63, 50), greedy(None, logprobs=0))
    assert [(len(x.outputs[0].token_ids), x.outputs[0].finish_reason) for x in outputs] == [
        (1, "length"),
        (14, "length"),
    ]
    assert max(logprob_errors(tiny, output).max() for output in outputs) < 1e-3


def test_a_request_larger_than_the_pool_ends(tiny):
    with small_llm(tiny, num_gpu_blocks_override=2) as llm:
        with pytest.raises(ValueError, match="whole KV cache holds 32"):
            llm.generate(prompts_of(33))
        outputs = run(llm, prompts_of(20, 32, 3), greedy(100))
    assert [len(tokens) for tokens in tokens_of(outputs)] == [13, 1, 30]


def test_eos_ends_a_request_unless_it_is_ignored(tiny, llm, tmp_path):
    free = complete(llm, PROMPTS[0], SEEDED[0]).token_ids
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{EOS}, {free[4]}]}}')
    with small_llm(tiny, generation_config=tmp_path) as other:
        stopped = complete(other, PROMPTS[0], SamplingParams(seed=0))
        assert complete(other, PROMPTS[0], SEEDED[0]).token_ids == free
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (
        free[:5],
        "stop",
        None,
    )
    assert stopped.text == llm.get_tokenizer().decode(free[:4])


def test_padding_and_unused_cache_may_hold_nan(tiny, alone):
    sizes = {"mode": 0, "cudagraph_capture_sizes": [4, 64]}
    with small_llm(tiny, compilation_config=sizes) as llm:
        buffers = engine_of(llm).core.runner.buffers
        buffers.hidden.fill_(torch.nan)
        buffers.logits.fill_(torch.nan)
        fill_kv_cache_with_nan(llm)
        assert tokens_of(run(llm, PROMPTS[:3], SEEDED[:3])) == alone[:3]


def test_nan_logits_fail_only_their_request(checkpoint):
    with small_llm(checkpoint("llama")) as llm:
        expected = complete(llm, PROMPTS[0], greedy(4))
        poison = next(x for x in range(2, 99) if x not in expected.token_ids)
        engine_of(llm).model.embed_tokens.weight[poison] = torch.nan
        bad, good = run(llm, [{"prompt_token_ids": [poison]}, PROMPTS[0]], greedy(4))
    assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
    assert "NaN" in bad.outputs[0].stop_reason
    assert good.outputs[0] == expected


@pytest.mark.parametrize("method", ["append_tokens", "schedule", "release"])
def test_ctrl_c_leaves_the_engine_usable_with_all_blocks_free(llm, alone, monkeypatch, method):
    scheduler, calls = engine_of(llm).core.scheduler, itertools.count()
    original = getattr(scheduler, method)

    def interrupted(*arguments):
        result = original(*arguments)
        if next(calls) == 3:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(scheduler, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(llm, PROMPTS, SEEDED)
    assert metric(llm, "kv_cache_usage_perc") == metric(llm, "num_requests_waiting") == 0
    assert tokens_of(run(llm, PROMPTS, SEEDED)) == alone


def interrupt_once(monkeypatch, owner, method):
    def interrupted(*arguments):
        monkeypatch.setattr(owner, method, original)
        original(*arguments)
        raise KeyboardInterrupt

    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, interrupted)


@pytest.mark.parametrize("second", ["while recovering", "while aborting"])
def test_a_second_ctrl_c_does_no_harm_either(llm, alone, monkeypatch, second):
    engine = engine_of(llm).core
    if second == "while recovering":
        interrupt_once(monkeypatch, engine.scheduler, "schedule")
        interrupt_once(monkeypatch, engine.runner, "abandon_step")
        with pytest.raises(KeyboardInterrupt):
            run(llm, PROMPTS[1], SEEDED[1])
    else:
        stream = llm.stream(PROMPTS[1], sampled(99))
        next(stream)
        interrupt_once(monkeypatch, engine.scheduler.pool, "release")
        with pytest.raises(KeyboardInterrupt):
            stream.close()
    assert tokens_of(run(llm, PROMPTS, SEEDED)) == alone
    assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.gpu
def test_the_callers_stream_does_not_matter(llm, alone):
    for prompt, params, expected in zip(PROMPTS, SEEDED, alone, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            stopping = sampled(99, seed=params.seed, stop_token_ids=expected[-1:])
            tokens = complete(llm, prompt, stopping).token_ids
        assert tokens == expected[: len(tokens)]


def test_threads_share_an_engine(llm, alone):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda *pair: complete(llm, *pair).token_ids, PROMPTS, SEEDED)
        assert list(results) == alone


@pytest.mark.parametrize("mode", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_the_callers_generators_and_settings_are_untouched(tiny, mode):
    def state():
        gpus = [x.tolist() for x in torch.cuda.get_rng_state_all()]
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        settings = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
        variables = {k: v for k, v in os.environ.items() if not k.startswith("_TORCHINDUCTOR")}
        return variables | {"others": [*generators[:2], generators[2].tolist(), gpus, settings]}

    before = state()
    with small_llm(tiny, compilation_config=mode) as llm:
        run(llm, PROMPTS[:2], sampled())
    assert state() == before


@pytest.mark.parametrize("scope", [torch.inference_mode, torch.enable_grad])
def test_the_callers_grad_mode_does_not_matter(tiny, alone, scope):
    with scope():
        llm = small_llm(tiny)
    assert complete(llm, PROMPTS[0], SEEDED[0]).token_ids == alone[0]


@pytest.mark.parametrize("how", ["close", "del"])
def test_tensors_are_freed_while_outputs_live_on(tiny, how):
    llm = small_llm(tiny, compilation_config=3)
    outputs = run(llm, PROMPTS[:2], greedy(logprobs=1))
    held = [
        weakref.ref(x)
        for x in (engine_of(llm).cache.tensors[0], engine_of(llm).model.lm_head.weight)
    ]
    gc.disable()
    try:
        if how == "close":
            llm.close()
            with pytest.raises(RuntimeError, match="closed"):
                llm.generate("more")
        else:
            del llm
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()
    assert outputs[0].outputs[0].logprobs[0]


def keep_calling(llm, method, started):
    """Calls of 4,000 tokens or of 250, one after another until one raises."""
    params = greedy(250)
    while True:
        started.release()
        if method == "generate":
            run(llm, ["a"] * 16, params)
        elif method == "stream":
            list(llm.stream("a", params))
        else:
            list(llm.generate_unordered([("a", params)] * 16))


@pytest.mark.parametrize("backend", ["uni", pytest.param("mp", marks=pytest.mark.slow)])
def test_closing_from_another_thread_ends_every_call_with_an_error(tiny, backend):
    llm = small_llm(tiny, distributed_executor_backend=backend)
    methods = ["generate", "stream", "generate_unordered"]
    started = threading.Semaphore(0)
    with ThreadPoolExecutor(len(methods)) as threads:
        calls = [threads.submit(keep_calling, llm, method, started) for method in methods]
        for _ in methods:
            started.acquire()
        time.sleep(0.3)
        llm.close()
        for call in calls:
            with pytest.raises(RuntimeError, match="this LLM is closed"):
                call.result()


def test_a_signal_handler_may_close_the_engine_within_a_step(tiny, monkeypatch):
    llm = small_llm(tiny)
    scheduler = engine_of(llm).core.scheduler
    monkeypatch.setattr(scheduler, "append_tokens", lambda *_: signal.raise_signal(signal.SIGUSR1))
    usual = signal.signal(signal.SIGUSR1, lambda *_: llm.close())
    try:
        with pytest.raises(RuntimeError, match="this LLM is closed"):
            run(llm, "a", greedy())
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_metrics_and_timings(tiny):
    with small_llm(tiny) as llm:
        outputs = [run(llm, prompts_of(40), greedy(5))[0] for _ in range(2)]
        names = ("prompt_tokens", "generation_tokens", "prefix_cache_hits", "request_success")
        assert [metric(llm, name) for name in names] == [80, 10, 32, 2]
        waits = {x.name: x for x in llm.get_metrics()}["stepgraph:time_to_first_token_seconds"]
    assert waits.sum == pytest.approx(sum(x.metrics.time_to_first_token for x in outputs))
    times = outputs[0].metrics
    assert times.arrival_time <= times.first_scheduled_time <= times.first_token_time
    assert times.first_token_time < times.finished_time


def test_requests_that_may_run_longest_start_first(tiny):
    with small_llm(tiny, max_num_seqs=1) as llm:
        outputs = run(llm, prompts_of(3, 3, 3, 3), [greedy(n) for n in (2, 5, 2, 3)])
    starts = [output.metrics.first_scheduled_time for output in outputs]
    assert sorted(range(4), key=starts.__getitem__) == [1, 3, 0, 2]
