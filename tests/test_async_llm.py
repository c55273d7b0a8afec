"""`AsyncLLM`, against what `LLM` gives for the same requests."""

import asyncio
import dataclasses
import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from stepgraph import AsyncEngineArgs, AsyncLLM, LoRARequest, PoolingParams
from stepgraph.sampling_params import RequestOutputKind
from stepgraph.v1.engine.exceptions import EngineDeadError
from tests.checkpoints import reference_model, save_checkpoint
from tests.engines import DEVICE, complete, greedy, prompts_of, run, sampled, small_llm
from tests.runtime.lora.adapters import error_against_peft, save_adapter
from tests.runtime.multimodal.checkpoints import save_embedder

SMALL = {"max_model_len": 256, "max_num_seqs": 8, "dtype": "float32", "compilation_config": 0}
ON_ONE_GPU = {"devices": [0, 0]} if DEVICE == "cuda" else {}
LAYOUTS = {
    "one rank": {},
    "tensor shards": {"tensor_parallel_size": 2} | ON_ONE_GPU,
    "pipeline": {"pipeline_parallel_size": 2} | ON_ONE_GPU,
    "replicas": {"data_parallel_size": 2} | ON_ONE_GPU,
    "speculation": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
}
PROMPT = "The tide went out"
LONG = greedy(200)


class Extension:
    """As OpenRLHF's."""

    def push(self, pairs):
        self.model_runner.model.load_weights(weights=pairs)
        return self.device.type, self.model_config.dtype


def start(folder, **arguments):
    return AsyncLLM.from_engine_args(AsyncEngineArgs(folder, **SMALL | arguments))


@pytest.fixture(
    scope="module",
    params=[x if not LAYOUTS[x] else pytest.param(x, marks=pytest.mark.slow) for x in LAYOUTS],
)
def shared(request, tiny):
    features = {"enable_sleep_mode": True, "enable_lora": True, "max_num_batched_tokens": 64}
    extension = f"{__name__}.Extension"
    engine = start(tiny, worker_extension_cls=extension, **features | LAYOUTS[request.param])
    yield engine
    engine.shutdown()


@pytest.fixture
def engine(shared):
    yield shared
    assert not shared.output_processor.get_num_unfinished_requests()
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    assert [wait(metric(shared, name)) for name in gauges] == [0, 0, 0]


def wait(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 200))


async def metric(engine, name):
    return sum(x.value for x in await engine.get_metrics() if x.name == f"vllm:{name}")


async def collect(outputs):
    return [output async for output in outputs]


async def last(outputs):
    return (await collect(outputs))[-1].outputs[0]


async def started(engine, request_id, params=LONG):
    """A request that has its first token."""
    outputs = engine.generate(PROMPT, params, request_id)
    await anext(outputs)
    return outputs


@pytest.mark.parametrize("kind", list(RequestOutputKind))
def test_each_kind_of_stream_adds_up_to_the_offline_output(engine, llm, kind):
    prompts = [PROMPT, *prompts_of(3, 70, 100)]
    params = sampled(30, n=2, seed=4, logprobs=2, prompt_logprobs=1, stop=["e t", "ai"])
    streamed = dataclasses.replace(params, output_kind=kind)

    async def program():
        streams = [engine.generate(x, streamed, f"r{i}") for i, x in enumerate(prompts)]
        return await asyncio.gather(*map(collect, streams))

    for outputs, expected in zip(wait(program()), run(llm, prompts, params), strict=True):
        assert [x.finished for x in outputs] == [False] * (len(outputs) - 1) + [True]
        assert kind is not RequestOutputKind.FINAL_ONLY or len(outputs) == 1
        assert outputs[0].prompt_token_ids == expected.prompt_token_ids
        scores = outputs[0].prompt_logprobs.logprobs
        np.testing.assert_allclose(scores, expected.prompt_logprobs.logprobs, atol=1e-3)
        for whole in expected.outputs:
            parts = [x for output in outputs for x in output.outputs if x.index == whole.index]
            if kind is not RequestOutputKind.DELTA:
                assert all(whole.text.startswith(part.text) for part in parts)
                parts = parts[-1:]
            assert "".join(part.text for part in parts) == whole.text
            assert [token for part in parts for token in part.token_ids] == whole.token_ids
            assert [list(x) for part in parts for x in part.logprobs] == list(
                map(list, whole.logprobs)
            )
            assert (parts[-1].finish_reason, parts[-1].stop_reason) == (
                whole.finish_reason,
                whole.stop_reason,
            )


def test_two_event_loops_stream_tokens_without_logprobs_at_once(engine, llm):
    prompts = [[PROMPT, "la la la la"], prompts_of(3, 70)]
    params = sampled(40, n=2, seed=4)
    streamed = dataclasses.replace(params, output_kind=RequestOutputKind.DELTA)

    async def program(number):
        streams = [
            engine.generate(x, streamed, f"{number}-{i}") for i, x in enumerate(prompts[number])
        ]
        return await asyncio.gather(*map(collect, streams))

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda number: wait(program(number)), range(2))
    expected = run(llm, prompts[0] + prompts[1], params)
    for outputs, request in zip(first + second, expected, strict=True):
        for whole in request.outputs:
            parts = [x for output in outputs for x in output.outputs if x.index == whole.index]
            assert [token for part in parts for token in part.token_ids] == whole.token_ids
            assert "".join(part.text for part in parts) == whole.text
    assert max(map(len, first + second)) > 2


def test_a_bad_request_fails_alone(engine, llm):
    async def program():
        running = await started(engine, "good")
        for prompt, request_id, cause in [([10**6], "bad", "an id in"), (PROMPT, "good", "in use")]:
            with pytest.raises(ValueError, match=cause):
                await collect(engine.generate(prompt, greedy(), request_id))
        return await last(running)

    assert wait(program()).token_ids == complete(llm, PROMPT, LONG).token_ids


def test_abort_keeps_the_tokens_and_cancelling_frees_the_request(engine, llm):
    async def program():
        before = await metric(engine, "generation_tokens")
        aborted, cancelled = await started(engine, "a"), await started(engine, "b")
        reader = asyncio.create_task(collect(cancelled))
        await asyncio.sleep(0)
        reader.cancel()
        await engine.abort(["a", "unknown"])
        await engine.wait_for_requests_to_drain(5)
        return await last(aborted), await metric(engine, "generation_tokens") - before

    completion, num_generated = wait(program())
    assert completion.finish_reason == "abort" and num_generated < 2 * LONG.max_tokens
    expected = complete(llm, PROMPT, greedy(len(completion.token_ids)))
    assert (completion.token_ids, completion.text) == (expected.token_ids, expected.text)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
@pytest.mark.parametrize("sleeps", [False, True])
def test_pausing_or_sleeping_holds_new_requests(engine, llm, mode, sleeps):
    async def program():
        earlier = asyncio.create_task(last(await started(engine, "earlier")))
        await (engine.sleep(1, mode) if sleeps else engine.pause_generation(mode=mode))
        later = asyncio.create_task(last(engine.generate(PROMPT, greedy(), "later")))
        await asyncio.sleep(0.1)
        assert (await engine.is_sleeping(), await engine.is_paused()) == (sleeps, not sleeps)
        assert not later.done() and earlier.done() == (mode != "keep")
        unfinished = [await metric(engine, f"num_requests_{x}") for x in ("running", "waiting")]
        assert sum(unfinished) == 1 + (mode == "keep")
        await (engine.wake_up() if sleeps else engine.resume_generation())
        return await earlier, await later

    earlier, later = wait(program())
    expected = complete(llm, PROMPT, LONG).token_ids
    assert later.token_ids == expected[:12]
    assert earlier.finish_reason == ("abort" if mode == "abort" else "length")
    assert earlier.token_ids == expected[: len(earlier.token_ids)]


def test_a_pause_that_began_during_a_sleep_holds_after_it(engine):
    async def program():
        kept = asyncio.create_task(last(await started(engine, "kept")))
        await engine.sleep(1, "keep")
        held = asyncio.create_task(last(engine.generate(PROMPT, greedy(1), "held")))
        await asyncio.sleep(0.1)
        await engine.pause_generation(mode="wait", clear_cache=False)
        before = await metric(engine, "generation_tokens")
        await engine.wake_up()
        await asyncio.sleep(0.3)
        assert await metric(engine, "generation_tokens") == before
        await engine.resume_generation()
        return await kept, await held

    assert [x.finish_reason for x in wait(program())] == ["length"] * 2


def test_resuming_does_not_cut_short_a_sleep_that_waits(engine):
    async def program():
        running = await started(engine, "a")
        sleeping = asyncio.create_task(engine.sleep(1, "wait"))
        await asyncio.sleep(0)
        await engine.resume_generation()
        await sleeping
        assert not engine.output_processor.get_num_unfinished_requests()
        await engine.wake_up()
        return await last(running)

    assert wait(program()).finish_reason == "length"


def test_a_closed_event_loop_is_not_kept(engine):
    async def program():
        await last(engine.generate(PROMPT, greedy(3), "a"))
        return weakref.ref(asyncio.get_running_loop())

    loops = [wait(program()) for _ in range(3)]
    gc.collect()
    assert [loop() for loop in loops[:-1]] == [None, None]


def test_a_refused_sleep_aborts_nothing(engine):
    async def program():
        running = await started(engine, "a")
        with pytest.raises(ValueError, match="level"):
            await engine.sleep(3)
        return await last(running)

    assert wait(program()).finish_reason == "length"


def test_weights_change_between_requests(engine, tiny, llm, tmp_path):
    other = save_checkpoint("qwen3", tmp_path, seed=1)
    pairs = list(reference_model(other).state_dict().items())
    with small_llm(other) as other_llm:
        expected = [complete(x, PROMPT, greedy()).token_ids for x in (other_llm, llm)] * 2

    async def program():
        async def tokens():
            return (await last(engine.generate(PROMPT, greedy(), "a"))).token_ids

        answers = await engine.collective_rpc("push", args=(pairs,))
        assert set(answers) == {(DEVICE, engine.model_config.dtype)}
        outputs = [await tokens()]
        await engine.reload_weights(tiny)
        outputs.append(await tokens())

        await engine.sleep(2)
        held = asyncio.create_task(tokens())
        await engine.wake_up()
        await asyncio.sleep(0.1)
        assert not held.done()  # there are no weights
        await engine.load_weights(iter(pairs))
        outputs.append(await held)
        await engine.collective_rpc("load_weights", args=[reference_model(tiny).state_dict()])
        return [*outputs, await tokens()]

    assert wait(program()) == expected


def test_an_adapter_comes_and_goes_while_a_request_runs(engine, tiny, llm, tmp_path):
    lora = LoRARequest("a", 7, save_adapter(tiny, tmp_path).lora_path)

    async def program():
        running = await started(engine, "base")
        with pytest.raises(ValueError, match="missing"):
            await engine.add_lora(LoRARequest("b", 8, tmp_path / "missing"))
        await engine.add_lora(lora)
        assert await engine.list_loras() == {7}
        params = greedy(logprobs=1, prompt_logprobs=1)
        outputs = await collect(engine.generate(PROMPT, params, "lora", lora_request=lora))
        assert [await engine.remove_lora(7), await engine.remove_lora(7)] == [True, False]
        return outputs[-1], await last(running)

    adapted, base = wait(program())
    assert error_against_peft(tiny, adapted) < 1e-3
    assert base.token_ids == complete(llm, PROMPT, LONG).token_ids


def test_an_added_adapter_keeps_its_weights_whatever_becomes_of_its_files(engine, tiny, tmp_path):
    folder = tmp_path / "adapter"
    lora = save_adapter(tiny, folder)

    async def program():
        async def score():
            outputs = engine.generate(PROMPT, greedy(logprobs=0), "a", lora_request=lora)
            return pytest.approx((await last(outputs)).cumulative_logprob, abs=1e-4)

        await engine.add_lora(lora)
        first = await score()
        save_adapter(tiny, folder, seed=1)
        assert (await score()).expected == first
        await engine.add_lora(lora)
        second = await score()
        shutil.rmtree(folder)
        await engine.reset_prefix_cache()
        assert (await score()).expected == second != first.expected
        await engine.remove_lora(lora.lora_int_id)
        with pytest.raises(ValueError, match="cannot use the adapter"):
            await score()

    wait(program())


def test_collective_rpc_takes_a_function_and_reports_its_failure(engine):
    ranks = wait(engine.collective_rpc(lambda worker, x: worker.rank + x, kwargs={"x": 1}))
    assert ranks == list(range(1, engine.client.config.world_size + 1))
    with pytest.raises(ValueError, match="no method 'slep'"):
        wait(engine.collective_rpc("slep"))
    with pytest.raises(ZeroDivisionError):
        wait(engine.collective_rpc(lambda worker: 1 / 0))


@pytest.mark.slow
def test_encode_gives_the_offline_embedding_and_a_dropped_engine_ends(tmp_path):
    folder = save_embedder("bert", tmp_path)
    engine = start(folder, runner="pooling", max_model_len=64)
    (output,) = wait(collect(engine.encode(PROMPT, PoolingParams(), "a")))
    with small_llm(folder, runner="pooling", max_model_len=64) as llm:
        (expected,) = llm.embed(PROMPT, use_tqdm=False)
    np.testing.assert_allclose(output.outputs.data, expected.outputs.data, atol=1e-5)
    with pytest.raises(ValueError, match="call encode"):
        wait(collect(engine.generate(PROMPT, greedy(), "a")))

    (pid,) = wait(engine.collective_rpc(lambda worker: psutil.Process().pid))
    del engine
    gc.collect()
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_a_dead_engine_fails_every_request(tiny):
    with pytest.raises(ValueError, match="max_model_len"):
        start(tiny, max_model_len=10**6)
    engine = start(tiny)

    async def program():
        (pid,) = await engine.collective_rpc(lambda worker: psutil.Process().pid)
        running = await started(engine, "a")
        psutil.Process(pid).kill()
        for work in (last(running), engine.check_health(), engine.get_metrics()):
            with pytest.raises(EngineDeadError, match="Killed"):
                await work

    wait(program())
    assert engine.errored
