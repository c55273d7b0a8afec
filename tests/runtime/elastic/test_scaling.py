"""Real ranks join and leave, and every request still gets the tokens of one process."""

import asyncio
import contextlib
import io
import os
import pickle
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from stepgraph import AsyncEngineArgs, AsyncLLM
from stepgraph.runtime.elastic.executor import ElasticExecutor
from stepgraph.runtime.engine.raw_request import RawRequest
from tests.checkpoints import QUANTIZED_CHECKPOINTS, edit_config, logprob_errors, save_checkpoint
from tests.engines import DEVICE, greedy, metric, prompts_of, run, small_llm
from tests.runtime.distributed.ranks import assert_same, job
from tests.runtime.distributed.test_launched import COMPILED
from tests.runtime.distributed.test_workers import ctrl_c_raises, workers_of  # noqa: F401
from tests.runtime.elastic import faults
from tests.runtime.elastic.test_arguments import ELASTIC
from tests.runtime.lora.adapters import save_adapter
from tests.server.servers import GREEDY, PROMPT, serving, wait_until

pytestmark = pytest.mark.slow

SMALL = {"skip_tokenizer_init": True, "max_model_len": 64, "max_num_batched_tokens": 32}
SHARED_GPU = {"devices": [0] * 4} if DEVICE == "cuda" else {}
OPTIONS = ELASTIC | SMALL | SHARED_GPU | {"worker_extension_cls": f"{faults.__name__}.Extension"}
MOVING = {"step_interval": 7, "window_size": 5}
HALVES = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 8}
LONG = GREEDY | {"max_tokens": 100}


def of_one_process(folder, jobs, **options):
    with small_llm(folder, **SMALL | options) as whole:
        return run(whole, *jobs)


@contextlib.contextmanager
def under_load(llm, expected):
    """A thread runs `job` over and over. Yields a function that waits for one more whole run."""
    has_ended = threading.Event()
    runs = []

    def load():
        while not has_ended.is_set():
            assert_same(run(llm, *job()), expected)
            runs.append(None)
            has_ended.wait(0.5)  # ranks that start need the cores too

    def wait_for_a_run():
        count = len(runs)
        wait_until(lambda: len(runs) > count + 1 or thread.done(), 200)

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(load)
        try:
            yield wait_for_a_run
        finally:
            has_ended.set()
    thread.result()


def tokens_of_each_rank(llm):
    reports = llm.collective_rpc("metrics")
    return [x.value for report in reports for x in report if x.name.endswith(":generation_tokens")]


def files_in_the_compile_cache():
    folder = Path(os.environ["STEPGRAPH_CACHE_DIR"])
    return {x for x in folder.rglob("*") if x.suffix in (".cubin", ".so", ".pickle")}


def test_two_four_two_under_load(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPGRAPH_CACHE_DIR", str(tmp_path / "cache"))  # no other test adds to it
    folder = shutil.copytree(checkpoint("deepseek-v3"), tmp_path / "model")
    expected = of_one_process(folder, job())
    assert logprob_errors(folder, expected[0]).max() < 2e-3
    with small_llm(folder, **OPTIONS | COMPILED, eplb_config=MOVING) as llm:
        (folder / "model.safetensors").unlink()
        llm.warmup()
        with under_load(llm, expected) as wait_for_a_run:
            wait_for_a_run()
            compiled = files_in_the_compile_cache()
            llm.scale_elastic_ep(4)
            wait_for_a_run()
            assert min(tokens_of_each_rank(llm)) > 0
            assert llm.collective_rpc(lambda worker: worker.rank) == [0, 1, 2, 3]
            assert "data_parallel_size=4" in repr(llm)
            for counts in llm.collective_rpc("compilations")[2:]:
                assert counts["num_compiled_artifacts_loaded"]
                assert not counts["num_graphs_seen"] and not counts["num_inductor_compiles"]
            new_files = sorted(x.name for x in files_in_the_compile_cache() - compiled)

            workers = workers_of(llm)
            before = metric(llm, "generation_tokens")
            llm.scale_elastic_ep(2)
            assert metric(llm, "generation_tokens") >= before
            assert [worker.is_running() for worker in workers] == [True, True, False, False]
            wait_for_a_run()
        num_tokens = sum(len(output.outputs[0].token_ids) for output in expected)
        assert metric(llm, "generation_tokens") % num_tokens == 0
        assert metric(llm, "eplb_moved_experts")
        llm.explain(text := io.StringIO())
        assert "0 of 2" in text.getvalue()

        with pytest.raises(ValueError, match='"num_redundant_experts": 12'):
            llm.scale_elastic_ep(1)
        with pytest.raises(ValueError, match="needs 1000 ranks"):
            llm.scale_elastic_ep(1000)
        llm.scale_elastic_ep(2)
        assert workers_of(llm) == workers[:2]
    # The experts get twice the rows, for which their kernels may have other tile sizes.
    assert all(re.search(r"(gemm|gemv|group_by_expert).*\.cubin", x) for x in new_files), new_files


@pytest.mark.parametrize(
    ("options", "size", "cases"),
    [
        (
            HALVES,
            3,
            [
                ("2 build kill", r"rank 2 died \(Killed\)"),
                ("2 connect kill", r"rank 2 died \(Killed\)"),
                ("2 copy linger", r"rank 2 died \(Killed\)"),
                ("2 forward kill", r"rank 2 died \(Killed\)"),
                ("2 forward raise", "rank 2 failed: MemoryError: no room"),
            ],
        ),
        (
            {"data_parallel_size": 1, "tensor_parallel_size": 2},
            2,
            [("3 connected kill", "rank 3 died"), ("3 forward linger", "rank 3 died")],
        ),
    ],
    ids=["replicas", "tensor shards"],
)
def test_a_rank_that_fails_while_joining_costs_no_request(
    checkpoint, monkeypatch, options, size, cases
):
    folder = checkpoint("deepseek-v3")
    expected = of_one_process(folder, job())
    with (
        small_llm(folder, **OPTIONS | options, eplb_config=MOVING) as llm,
        under_load(llm, expected) as wait_for_a_run,
    ):
        workers = workers_of(llm)
        children = set(psutil.Process().children())
        for fault, message in cases:
            monkeypatch.setenv(faults.VARIABLE, fault)
            with pytest.raises(RuntimeError, match=f"was not scaled to {size}: {message}"):
                llm.scale_elastic_ep(size)
            assert workers_of(llm) == workers
            assert set(psutil.Process().children()) <= children
            wait_for_a_run()
        monkeypatch.delenv(faults.VARIABLE)
        for new_size in (size, size - 1):
            llm.scale_elastic_ep(new_size)
            wait_for_a_run()
            assert min(tokens_of_each_rank(llm)) > 0


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_a_second_call_and_a_slow_drain_leave_the_old_replicas(checkpoint, monkeypatch):
    folder = checkpoint("qwen3.5-moe")  # with recurrent layers
    expected = of_one_process(folder, job())
    with small_llm(folder, **OPTIONS, eplb_config={"num_redundant_experts": 6}) as llm:
        refusals = []

        def interrupt_once_frozen():
            def is_frozen():
                return any(x.status() == "stopped" for x in psutil.Process().children())

            wait_until(is_frozen, 200)
            with pytest.raises(RuntimeError, match="being scaled already") as refusal:
                llm.scale_elastic_ep(1)
            refusals.append(refusal)
            os.kill(os.getpid(), signal.SIGINT)

        monkeypatch.setenv(faults.VARIABLE, "2 copy freeze")
        threading.Thread(target=interrupt_once_frozen).start()
        with pytest.raises(KeyboardInterrupt):
            llm.scale_elastic_ep(3)
        assert refusals and len(workers_of(llm)) == 2
        assert_same(run(llm, *job()), expected)

        # The caller's own requests are in flight, and nobody else takes their steps.
        results = llm.generate_unordered(zip(*job(), strict=True))
        outputs = dict([next(results)])
        with pytest.raises(TimeoutError, match="keeps its 2 replicas"):
            llm.scale_elastic_ep(1, drain_timeout=0)
        llm.scale_elastic_ep(1)
        outputs |= dict(results)
        assert_same([outputs[index] for index in range(5)], expected)
        assert_same(run(llm, *job()), expected)

        monkeypatch.delenv(faults.VARIABLE)
        llm.scale_elastic_ep(2)
        assert_same(run(llm, *job()), expected)
        assert min(tokens_of_each_rank(llm)) > 0


def test_a_stuck_rank_is_given_up_and_the_others_keep_one_state(checkpoint, tmp_path, monkeypatch):
    folder = checkpoint("qwen2-moe")
    retrained = save_checkpoint("qwen2-moe", tmp_path / "retrained", seed=1)
    moving = {"step_interval": 7, "use_async": False}
    with small_llm(folder, **OPTIONS, eplb_config=moving, enable_sleep_mode=True) as llm:
        run(llm, prompts_of(3), greedy(8))
        assert metric(llm, "eplb_placed_balancedness") < 1

        spawn = ElasticExecutor._spawn

        def spawn_impatiently(executor, ranks):
            joiners = spawn(executor, ranks)
            send = joiners.send

            def shortening(worker, command, is_timed):
                if pickle.loads(command)[0] == "build":  # a busy machine imports slowly
                    joiners.timeout_seconds = 10
                send(worker, command, is_timed)

            joiners.send = shortening
            return joiners

        with monkeypatch.context() as patch:
            patch.setattr(ElasticExecutor, "_spawn", spawn_impatiently)
            patch.setenv(faults.VARIABLE, "2 build wait")
            with pytest.raises(RuntimeError, match="was not scaled to 3: rank 2 hangs"):
                llm.scale_elastic_ep(3)

        llm.scale_elastic_ep(3)
        reports = llm.collective_rpc("metrics")
        placed = {x.value for report in reports for x in report if "placed_balanced" in x.name}
        assert len(placed) == 1

        # Only the replica that leaves sees a request after the push.
        llm.sleep(2), llm.wake_up()
        llm.load_weights(load_file(retrained / "model.safetensors"))
        raw = RawRequest(*prompts_of(3), greedy())
        llm.collective_rpc(lambda x: x.rank == 2 and bool(x._engine.input_processor.process([raw])))
        llm.scale_elastic_ep(2, drain_timeout=0)
        llm.reload_weights()
        (output,) = run(llm, prompts_of(9), greedy(4, logprobs=1))
        assert logprob_errors(folder, output).max() < 2e-3


def test_a_new_rank_gets_the_live_weights_and_adapters(checkpoint, tmp_path):
    """The config ties the head, and the checkpoint unties it."""
    folder = shutil.copytree(checkpoint("qwen2-moe"), tmp_path / "model")
    retrained = save_checkpoint("qwen2-moe", tmp_path / "retrained", seed=1)
    lora = save_adapter(folder, tmp_path / "adapter", r=4, target_modules=["q_proj", "o_proj"])
    edit_config(folder, tie_word_embeddings=True)
    edit_config(retrained, tie_word_embeddings=True)
    prompts, params = prompts_of(*[9] * 3), greedy(logprobs=1)
    with small_llm(retrained, **SMALL, enable_lora=True) as whole:
        expected = run(whole, prompts, params, lora_request=lora)

    async def assert_agrees(engine):
        """The prompts are added together, so that every replica gets one."""
        raw = [RawRequest(prompt, params, lora=lora) for prompt in prompts]
        outputs = {position: x async for position, x in engine.client.add("all", raw)}
        assert_same([outputs[position] for position in range(len(prompts))], expected)

    async def main(engine):
        await engine.load_weights(load_file(retrained / "model.safetensors"))
        await engine.collective_rpc("update_config", args=[{"model": str(retrained)}])
        await engine.add_lora(lora)
        shutil.rmtree(lora.lora_path)
        await engine.sleep()
        with pytest.raises(RuntimeError, match="the engine is asleep"):
            await engine.scale_elastic_ep(3)
        await engine.wake_up()

        scaling = asyncio.create_task(engine.scale_elastic_ep(3))
        await asyncio.sleep(0.1)
        scaling.cancel()
        deadline = time.monotonic() + 200
        while engine.client.config.data_parallel_size != 3:
            assert time.monotonic() < deadline
            await assert_agrees(engine)
            await asyncio.sleep(0.5)
        await assert_agrees(engine)
        reports = await engine.collective_rpc("metrics")
        assert next(x.value for x in reports[2] if x.name.endswith(":generation_tokens"))

        await engine.sleep(2)
        await engine.wake_up()
        await engine.reload_weights()
        await assert_agrees(engine)

    options = OPTIONS | {"enable_lora": True, "enable_sleep_mode": True, "max_num_seqs": 8}
    arguments = AsyncEngineArgs(model=folder, dtype="float32", compilation_config=0, **options)
    engine = AsyncLLM.from_engine_args(arguments)
    try:
        asyncio.run(main(engine))
    finally:
        engine.shutdown()


def test_a_new_rank_gets_quantized_weights_and_static_scales(tmp_path):
    folder = shutil.copytree(QUANTIZED_CHECKPOINTS / "ct-int8-static-moe", tmp_path / "model")
    jobs = [{"prompt_token_ids": list(range(5, 90, 7))}] * 3, greedy(4, logprobs=1)
    with small_llm(folder, **OPTIONS) as llm:
        expected = run(llm, *jobs)
        weights = (folder / "model.safetensors").rename(tmp_path / "away")
        llm.scale_elastic_ep(3)
        assert_same(run(llm, *jobs), expected, tolerance=0.05)
        assert min(tokens_of_each_rank(llm)) > 0
        weights.rename(folder / "model.safetensors")
        llm.reload_weights()
        assert_same(run(llm, *jobs), expected, tolerance=0.05)


def test_the_route(checkpoint):
    flags = ["-dp", 2, "--enable-expert-parallel", "--enable-eplb", "--enable-elastic-ep"]
    flags += ["--dev-mode", *(["--devices", "[0, 0, 0, 0]"] if SHARED_GPU else [])]
    with serving(checkpoint("qwen2-moe"), *flags, key="secret") as server:

        def complete():
            answer = server.post("/v1/completions", prompt=[PROMPT] * 3, **GREEDY)
            return [choice["text"] for choice in answer["choices"]]

        def is_scaling():
            return server.post("/is_scaling_elastic_ep")["is_scaling_elastic_ep"]

        route = "/scale_elastic_ep"
        body = {"new_data_parallel_size": 3}
        assert server.http.post(route, json=body, headers={"authorization": ""}).status_code == 401
        page = {"origin": "http://localhost:1"}
        assert server.http.post(route, json=body, headers=page).status_code == 403
        for size in (None, 0, True, "3", 2.5, 1, 1000):
            assert server.refusal(route, new_data_parallel_size=size)["param"] in body
        assert server.refusal(route, **body, drain_timeout=-1)["param"] == "drain_timeout"

        expected = complete()
        with ThreadPoolExecutor(1) as pool:
            scaled = pool.submit(server.post, route, **body)
            wait_until(is_scaling)
            server.refusal(route, 409, **body)
            while not scaled.done():
                assert complete() == expected
                time.sleep(0.5)
        assert scaled.result() == {"message": "Scaled to 3 data parallel engines"}
        assert server.http.get("/get_world_size").json() == {"world_size": 3}
        assert complete() == expected

        before = server.metric("generation_tokens_total")
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(server.post, "/v1/completions", prompt=[PROMPT] * 3, **LONG)
            wait_until(lambda: server.metric("num_requests_running") == 3)
            server.refusal(route, 408, new_data_parallel_size=2, drain_timeout=0)
            server.post(route, new_data_parallel_size=2)
        assert long.result()["usage"]["completion_tokens"] == 3 * LONG["max_tokens"]
        assert server.metric("generation_tokens_total") == before + 3 * LONG["max_tokens"]
        assert complete() == expected
