"""Workers that `LLM` starts by itself."""

import io
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph import LLM, LogitsProcessor, StructuredOutputsParams
from tests.checkpoints import reference_model
from tests.engines import (
    DEVICE,
    greedy,
    metric,
    prompts_of,
    run,
    sampled,
    small_llm,
    start_python,
    tokens_of,
)
from tests.marks import slow
from tests.runtime.distributed.ranks import EXPERTS, STAGES, TENSORS, assert_same, job
from tests.runtime.lora.adapters import save_adapter
from tests.runtime.weights.test_updates import assert_runs_as

REPLICAS = {"data_parallel_size": 2}
DEVICES = {"devices": [0, 0]} if DEVICE == "cuda" else {}


class Misbehave(LogitsProcessor):
    def wanted_by(self, params):
        return bool(params.extra_args)

    def admit(self, slot, params):
        if torch.distributed.get_rank() == 1:
            time.sleep(params.extra_args["sleep"])
            torch.index_select = params.extra_args.get("index_select", torch.index_select)

    def apply(self, scores, rows):
        pass


class RaisesOnFirstRank(LogitsProcessor):
    capturable = True
    is_in_use = False

    def wanted_by(self, params):
        return bool(params.extra_args)

    def admit(self, slot, params):
        self.is_in_use = torch.distributed.get_rank() == 0

    def apply(self, scores, rows):
        if self.is_in_use:
            raise ZeroDivisionError


def workers_of(llm):
    return [psutil.Process(x.process.pid) for x in llm.executor.processes.workers]


def split_llm(folder, split, **options):
    return small_llm(folder, **{"skip_tokenizer_init": True} | split | DEVICES | options)


def test_replicas_share_the_work_and_keep_the_order(tiny, llm, retrained):
    with split_llm(tiny, REPLICAS, enable_sleep_mode=True) as replicas:
        assert_same(run(replicas, *job()), run(llm, *job()))
        assert metric(replicas, "generation_tokens") == 90
        shares = [report[1].value for report in replicas.executor.collective_rpc("metrics")]
        assert min(shares) >= 40

        assert len(set(map(tuple, tokens_of(run(replicas, prompts_of(5) * 4, sampled()))))) == 4
        with pytest.raises(ValueError, match="prompt 2: the prompt is empty"):
            run(replicas, [*prompts_of(3, 4), {"prompt_token_ids": []}], greedy())
        jobs = [(x, greedy(3)) for x in [*prompts_of(*range(1, 40)), 7]]
        results = dict(replicas.generate_unordered(jobs))
        assert isinstance(results.pop(39), ValueError)
        expected = run(llm, prompts_of(*range(1, 40)), greedy(3))
        assert tokens_of(results[index] for index in range(39)) == tokens_of(expected)

        replicas.sleep(2), replicas.wake_up()
        with pytest.raises(RuntimeError, match="lacks the weight"):
            run(replicas, *job())
        assert replicas.collective_rpc("reload_weights", args=[retrained]) == [None, None]
        assert_runs_as(replicas, retrained)
        workers = workers_of(replicas)
        sockets = [
            x for worker in workers for x in worker.net_connections() if x.status == "LISTEN"
        ]
        assert sockets and {x.laddr.ip for x in sockets} <= {"127.0.0.1", "::1"}
    assert not any(worker.is_running() for worker in workers)


@pytest.fixture
def ctrl_c_raises():
    """A shell starts its background jobs with the signal ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.slow
@pytest.mark.usefixtures("ctrl_c_raises")
def test_a_pipeline_streams_obeys_grammars_and_outlasts_ctrl_c(tiny, llm, retrained, tmp_path):
    with split_llm(tiny, STAGES, skip_tokenizer_init=False) as pipeline:
        chat = [{"role": "user", "content": "Where are the herons?"}]
        params = greedy(20, structured_outputs=StructuredOutputsParams(regex="[a-h ]{5,30}"))
        answers = [x.chat([chat] * 3, params, use_tqdm=False)[2].outputs for x in (pipeline, llm)]
        assert answers[0] == answers[1]
        texts = ["".join(x.stream("The tide", greedy(25))) for x in (pipeline, llm)]
        assert texts[0] == texts[1]

        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            run(pipeline, prompts_of(*[5] * 400), greedy(200))
        assert metric(pipeline, "num_requests_running") == 0

        weights = dict(reference_model(retrained).named_parameters())
        with pytest.raises(ValueError, match="has shape"):  # only the last stage can tell
            pipeline.load_weights(weights | {"lm_head.weight": torch.zeros(3)})
        assert_same(run(pipeline, *job()), run(llm, *job()))
        pipeline.load_weights(weights.items())
        with pipeline.profile(tmp_path / "trace.json"):
            assert_runs_as(pipeline, retrained)
        pipeline.explain(text := io.StringIO())
    assert "ranks [0, 1]" in text.getvalue()
    assert "stepgraph: launch" in (tmp_path / "trace.json").read_text()


@pytest.mark.slow
def test_replicas_that_share_experts_serve_a_lone_request(checkpoint):
    folder, (prompts, params) = checkpoint("granitemoe"), job()
    with small_llm(folder) as whole, split_llm(folder, EXPERTS) as spread:
        for count in (5, 1):
            jobs = prompts[:count], params[:count]
            assert_same(run(spread, *jobs), run(whole, *jobs))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (signal.SIGKILL, r"rank 1 died \(Killed\)"),
        slow(signal.SIGSTOP, "rank 1 hangs: it has stopped responding"),
        slow(1000, r"^rank 1 hangs at \S*test_workers.py:\d+ \(distributed_timeout_seconds=2\)"),
        slow(None, "rank 1 failed: TypeError"),
    ],
    ids=["killed", "frozen", "stuck", "raises"],
)
def test_a_fault_becomes_an_error_that_names_the_rank(tiny, monkeypatch, fault, message):
    monkeypatch.setattr("stepgraph.runtime.executors.processes._GRACE_SECONDS", 1)
    with split_llm(tiny, TENSORS, logits_processors=[Misbehave], enforce_eager=True) as llm:
        workers, is_signal = workers_of(llm), isinstance(fault, signal.Signals)
        run(llm, prompts_of(3), greedy(2))
        llm.executor.processes.timeout_seconds = 2  # a busy machine may need longer to start
        if is_signal:
            threading.Timer(0.1, workers[1].send_signal, [fault]).start()
        # None breaks a function that the engine itself calls.
        misbehave = {"sleep": fault} if fault else {"sleep": 0, "index_select": None}
        started = time.monotonic()
        with pytest.raises(RuntimeError, match=message):
            run(
                llm,
                prompts_of(*[5] * 200),
                greedy(200, extra_args={} if is_signal else misbehave),
            )
        assert time.monotonic() - started < 8
        assert not any(worker.is_running() for worker in workers)
        with pytest.raises(RuntimeError, match="the workers have been stopped"):
            run(llm, prompts_of(3), greedy())


@pytest.mark.slow
@pytest.mark.parametrize("split", [TENSORS, STAGES], ids=["tensors", "stages"])
def test_a_processor_that_raises_on_one_rank_ends_its_request_on_all(tiny, llm, split):
    prompts, params = prompts_of(5, 9), [greedy(extra_args={"sleep": "no time"}), greedy()]
    with split_llm(tiny, split, logits_processors=[Misbehave]) as ranks:
        failed, other = (x.outputs[0] for x in run(ranks, prompts, params))
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "Misbehave.admit raised TypeError" in failed.stop_reason
    assert [other.token_ids] == tokens_of(run(llm, prompts[1], greedy()))


@pytest.mark.slow
@pytest.mark.parametrize("split", [TENSORS, EXPERTS], ids=["tensors", "experts"])
def test_a_capturable_processor_that_raises_on_one_rank_costs_others_nothing(checkpoint, split):
    folder = checkpoint("granitemoe")
    prompts, params = prompts_of(9, 5), [greedy(extra_args={"raises": True}), greedy()]
    options = {"logits_processors": [RaisesOnFirstRank], "distributed_timeout_seconds": 100}
    with split_llm(folder, split, **options) as ranks, small_llm(folder) as whole:
        failed, other = (x.outputs[0] for x in run(ranks, prompts, params))
        assert failed.finish_reason == "error" and "ZeroDivisionError" in failed.stop_reason
        assert [other.token_ids] == tokens_of(run(whole, prompts[1], greedy()))


@pytest.mark.slow
def test_an_adapter_that_one_stage_refuses_replaces_none(tiny, tmp_path):
    folder = tmp_path / "adapter"
    lora = save_adapter(tiny, folder)
    with split_llm(tiny, STAGES, enable_lora=True) as pipeline:
        pipeline.llm_engine.add_lora(lora)
        before = run(pipeline, prompts_of(9), greedy(logprobs=1), lora_request=lora)

        save_adapter(tiny, folder, seed=1)
        file = folder / "adapter_model.safetensors"
        matrices = load_file(file)
        matrices[max(matrices)] *= torch.nan  # of the last layer
        save_file(matrices, file)
        with pytest.raises(ValueError, match="holds NaN"):
            pipeline.llm_engine.add_lora(lora)
        assert_same(run(pipeline, prompts_of(9), greedy(logprobs=1), lora_request=lora), before)


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_workers_die_with_it(tiny):
    script = """
        import sys, time, stepgraph
        from tests.checkpoints import logprob_errors
        from tests.runtime.distributed.test_workers import *

        class Noise(stepgraph.LogitsProcessor):  # no worker can import it, as in a notebook
            def wanted_by(self, params): return True
            def admit(self, slot, params): pass
            def apply(self, scores, rows): scores += 99 * torch.randn_like(scores)

        llm = split_llm(sys.argv[1], TENSORS, logits_processors=[Noise])
        (output,) = run(llm, prompts_of(3), greedy(9, logprobs=0))
        print(float(logprob_errors(sys.argv[1], output).max()), flush=True)
        time.sleep(100)
    """
    with start_python(script, tiny) as parent:
        line, workers = parent.stdout.readline(), psutil.Process(parent.pid).children()
        parent.kill()
    assert float(line) < 1e-3 and len(workers) == 2
    _, alive = psutil.wait_procs(workers, timeout=3, callback=None)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


@pytest.mark.slow
def test_sizes_that_do_not_divide_the_model_are_refused_before_loading(checkpoint, tmp_path):
    (tmp_path / "config.json").write_text((checkpoint("mixtral") / "config.json").read_text())
    with pytest.raises(ValueError, match="2 ranks cannot share 5 experts evenly"):
        split_llm(tmp_path, EXPERTS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (TENSORS | {"devices": [0, 99]}, "need 100 GPUs"),
        (TENSORS | {"devices": [0]}, "a GPU for each of the 2 ranks"),
        ({"enable_expert_parallel": True}, "needs a tensor_parallel_size"),
        (STAGES | {"speculative_config": {"method": "ngram"}}, "cannot go with a pipeline"),
        (TENSORS | {"distributed_executor_backend": "external_launcher"}, "needs torchrun"),
        (TENSORS | {"distributed_executor_backend": "mpi"}, "must be one of"),
    ],
    ids=range(6),
)
def test_bad_arguments_start_no_worker(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, **options)


@pytest.mark.gpu
def test_more_ranks_than_cards_are_refused(tiny):
    with pytest.raises(ValueError, match=r"devices=\[0, 0\]"):
        LLM(tiny, data_parallel_size=torch.cuda.device_count() + 1)
