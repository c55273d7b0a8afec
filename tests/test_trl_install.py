"""What `stepgraph.trl.install` gives TRL, seen from empty modules that stand in for TRL's."""

import sys
from types import SimpleNamespace

import stepgraph.trl
from stepgraph import SamplingParams, StructuredOutputsParams
from tests.checkpoints import reference_model, save_checkpoint
from tests.runtime.weights.test_updates import assert_runs_as


def test_the_installed_engine_takes_a_trainers_weights(tiny, tmp_path, monkeypatch):
    retrained = save_checkpoint("qwen3", tmp_path, seed=1)
    generation = SimpleNamespace()
    trainer = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "trl.generation", SimpleNamespace(vllm_generation=generation))
    monkeypatch.setitem(sys.modules, "trl.trainer", SimpleNamespace(grpo_trainer=trainer))
    monkeypatch.setitem(sys.modules, "trl", SimpleNamespace())
    stepgraph.trl.install()

    assert generation.SamplingParams is SamplingParams
    assert generation.StructuredOutputsParams is StructuredOutputsParams
    for module in (generation, trainer):
        assert module.is_vllm_available()
        assert not module.is_vllm_available("0.12.0")

    small = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64}
    with generation.LLM(
        model=tiny, dtype="float32", compilation_config=0, enable_sleep_mode=True, **small
    ) as llm:
        assert llm.llm_engine.model_config.max_model_len == 64
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        model = llm.llm_engine.model_executor.driver_worker.model_runner.model
        for pair in reference_model(retrained).named_parameters():
            model.load_weights([pair])
        llm.collective_rpc("reload_weights")
        llm.wake_up(tags=["kv_cache"])
        assert_runs_as(llm, retrained)
