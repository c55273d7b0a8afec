"""`LLMEngine`, and the control methods that it shares with `LLM`."""

import threading
import time
import weakref

import numpy as np
import pytest
import torch

from stepgraph import LLM, EngineArgs, LLMEngine, LoRARequest, PoolingParams
from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.distributed import cleanup_dist_env_and_memory, destroy_model_parallel
from stepgraph.sampling_params import RequestOutputKind
from tests.checkpoints import reference_model
from tests.engines import (
    DEVICE,
    complete,
    engine_of,
    greedy,
    metric,
    prompts_of,
    run,
    sampled,
    small_llm,
    tokens_of,
)
from tests.runtime.lora.adapters import save_adapter

SMALL = {"max_model_len": 256, "max_num_seqs": 8, "dtype": "float32", "compilation_config": 0}
TWO_RANKS = {"tensor_parallel_size": 2} | ({"devices": [0, 0]} if DEVICE == "cuda" else {})


class Extension:
    def describe(self, label):
        return label, self.rank, self.device.type, self.model_config.dtype

    def push(self, pairs):
        self.model_runner.model.load_weights(weights=pairs)


class Clashing:
    def sleep(self):
        pass


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def ranks(request, tiny):
    """An engine of so many ranks, and their number."""
    split = TWO_RANKS if request.param == 2 else {}
    args = EngineArgs(tiny, worker_extension_cls=f"{__name__}.Extension", **SMALL | split)
    with LLM.from_engine_args(args) as llm:
        yield llm, request.param


def finish(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_steps_give_what_generate_gives(ranks, kind):
    llm, _ = ranks
    engine = llm.llm_engine
    prompts = ["The tide", prompts_of(90)[0]]
    params = sampled(6, n=2, seed=1, logprobs=1, output_kind=kind)
    expected = run(llm, prompts, params)

    assert engine.add_request("0", prompts[0], params) == "0"
    outputs = engine.step()
    engine.add_request("1", prompts[1], params)
    assert engine.get_num_unfinished_requests() == 2
    outputs += finish(engine)
    assert engine.step() == []
    for request_id, whole in enumerate(expected):
        ours = [output for output in outputs if output.request_id == str(request_id)]
        assert [output.finished for output in ours] == [False] * (len(ours) - 1) + [True]
        assert (len(ours) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
        ours = ours if kind is RequestOutputKind.DELTA else ours[-1:]
        for completion in whole.outputs:
            parts = [x for output in ours for x in output.outputs if x.index == completion.index]
            assert "".join(part.text for part in parts) == completion.text
            assert [token for part in parts for token in part.token_ids] == completion.token_ids
            assert parts[-1].cumulative_logprob == pytest.approx(
                completion.cumulative_logprob, abs=1e-3
            )


def test_an_aborted_request_gives_no_more_outputs_and_frees_its_id(ranks):
    llm, _ = ranks
    engine = llm.llm_engine
    engine.add_request("ab", "The tide", greedy(200))
    engine.add_request("done", "The tide", greedy(3))
    engine.step()
    run(llm, "another call takes steps too", greedy(5))
    engine.abort_request("ab")
    engine.abort_request(["done", "unknown"])
    engine.add_request("ab", [5, 6], greedy(2), arrival_time=1.0, prompt_text="given")
    outputs = finish(engine)
    assert {(x.prompt, x.metrics.arrival_time) for x in outputs} == {("given", 1.0)}
    assert metric(llm, "num_requests_running") == 0


def test_a_prompt_can_be_only_scored(llm):
    params = greedy(0, prompt_logprobs=1, n=2)
    llm.llm_engine.add_request("a", "The tide", params)
    (output,) = finish(llm.llm_engine)
    (expected,) = run(llm, "The tide", params)
    assert (output.prompt_logprobs, output.outputs) == (expected.prompt_logprobs, expected.outputs)


def test_a_refused_request_leaves_the_others_running(llm):
    engine = llm.llm_engine
    engine.add_request("a", "The tide", greedy(2))
    refusals = {
        "belongs to an unfinished request": {"request_id": "a"},
        "request_id must be a string": {"request_id": 1},
        "the prompt is empty": {"prompt": ""},
        "must be a SamplingParams": {"params": PoolingParams()},
        "trace_headers is not supported": {"trace_headers": {"traceparent": "x"}},
        "needs LLM.enable_lora": {"lora_request": LoRARequest("a", 1, "unread")},
    }
    for message, changes in refusals.items():
        with pytest.raises(ValueError, match=message):
            engine.add_request(**{"request_id": "b", "prompt": "x", "params": greedy()} | changes)
    assert {output.request_id for output in finish(engine)} == {"a"}


def test_bad_ids_and_parsers_are_named(llm, tiny):
    with pytest.raises(ValueError, match="request_ids must be"):
        llm.llm_engine.abort_request(5)
    with pytest.raises(ValueError, match="tool_call_parser must be one of"):
        LLMEngine.from_engine_args(EngineArgs(tiny, tool_call_parser="unknown"))


def test_pooling(tiny):
    with small_llm(tiny, runner="pooling") as llm:
        engine = llm.llm_engine
        engine.add_request("a", "The tide", PoolingParams(dimensions=8))
        (output,) = finish(engine)
        (expected,) = llm.embed("The tide", pooling_params=PoolingParams(dimensions=8))
        assert engine.get_supported_tasks() == ("embed", "token_embed")
    assert output.request_id == "a"
    np.testing.assert_allclose(output.outputs.data, expected.outputs.data, atol=1e-5)


@pytest.mark.slow
def test_adapters(tiny, tmp_path):
    lora = LoRARequest("a", 7, save_adapter(tiny, tmp_path).lora_path)
    engine = LLMEngine.from_engine_args(EngineArgs(tiny, enable_lora=True, **SMALL))
    assert engine.add_lora(lora) and engine.list_loras() == {7}
    engine.add_request("with", "The tide", greedy(), lora_request=lora)
    engine.add_request("without", "The tide", greedy())
    first, second = [output for output in finish(engine) if output.finished]
    assert tokens_of([first]) != tokens_of([second])
    assert engine.remove_lora(7) and not engine.remove_lora(7)


def test_collective_rpc_takes_names_and_functions(ranks):
    llm, count = ranks
    described = [("a", rank, DEVICE, torch.float32) for rank in range(count)]
    assert llm.collective_rpc("describe", args=["a"]) == described
    assert llm.collective_rpc("describe", 60, kwargs={"label": "a"}) == described
    assert llm.collective_rpc(lambda worker, x: worker.rank + x, args=[1]) == [1, 2][:count]
    assert llm.llm_engine.model_config.dtype is torch.float32
    with pytest.raises(ValueError, match="the nearest known one is 'describe'"):
        llm.collective_rpc("descibe")
    with pytest.raises(ValueError, match="method must be a name or a function"):
        llm.collective_rpc(None)
    with pytest.raises(ZeroDivisionError):
        llm.collective_rpc(lambda worker: 1 / 0, timeout=60)
    assert len(complete(llm, "fine", greedy(2)).token_ids) == 2


def test_a_timeout_ends_the_wait(ranks, tmp_path):
    llm, _ = ranks

    def wait_for_file(worker):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    with pytest.raises(TimeoutError, match=r"timeout=0\.05"):
        llm.collective_rpc(wait_for_file, timeout=0.05)
    (tmp_path / "go").touch()
    assert len(complete(llm, "fine", greedy(2)).token_ids) == 2
    for thread in threading.enumerate():
        if thread.name == "stepgraph-rpc":
            thread.join()


def test_apply_model_and_an_extension_change_the_weights(ranks, tiny):
    llm, count = ranks
    prompt = prompts_of(40)
    before = run(llm, prompt, greedy())
    assert llm.apply_model(lambda model: model.norm.weight.neg_().ndim) == [1] * count
    changed = run(llm, prompt, greedy())
    assert tokens_of(changed) != tokens_of(before)
    assert changed[0].num_cached_tokens == 0

    weight = reference_model(tiny).model.norm.weight.detach()
    llm.collective_rpc("push", args=[[("model.norm.weight", weight)]])
    assert tokens_of(run(llm, prompt, greedy())) == tokens_of(before)


def test_resetting_the_cache_of_running_requests(ranks):
    llm, _ = ranks
    engine = llm.llm_engine
    (prompt,) = prompts_of(40)
    expected = run(llm, prompt, greedy())
    engine.add_request("a", prompt, greedy())
    engine.step()
    assert engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    assert tokens_of(finish(engine)[-1:]) == tokens_of(expected)


def test_a_connector_cannot_be_reset(tiny):
    store = {"cpu_bytes_to_use": 2**20}
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": store}
    with small_llm(tiny, kv_transfer_config=config) as llm:
        with pytest.raises(ValueError, match="reset_connector is not supported"):
            llm.reset_prefix_cache(reset_connector=True)
        assert llm.reset_prefix_cache()


@pytest.mark.parametrize(
    ("name", "message"),
    [("tests.missing.Class", "cannot import"), (f"{__name__}.Clashing", "has 'sleep'")],
)
def test_a_bad_extension_is_named(tiny, name, message):
    with pytest.raises(ValueError, match=message):
        small_llm(tiny, worker_extension_cls=name)


@pytest.mark.parametrize(
    "statement",
    [
        "del llm",
        "del llm.llm_engine.model_executor.driver_worker; del llm.llm_engine.model_executor",
        "llm.llm_engine.engine_core.shutdown(); del llm.llm_engine",
    ],
)
def test_the_ways_to_free_an_engine(tiny, statement):
    names = {"llm": small_llm(tiny, skip_tokenizer_init=True)}
    names["llm"].llm_engine.add_request("a", [5, 6], greedy())
    names["llm"].llm_engine.step()
    assert names["llm"].llm_engine.model_config.max_model_len == 256
    model = weakref.ref(engine_of(names["llm"]).model)
    with gc_disabled():
        exec(statement, names)
        assert model() is None
    destroy_model_parallel()
    cleanup_dist_env_and_memory()
