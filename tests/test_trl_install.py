"""What `stepgraph.trl.install` gives TRL, seen from small modules that stand in for TRL's."""

import importlib
import sys

import pytest

import stepgraph.trl
from stepgraph import SamplingParams, StructuredOutputsParams
from tests.checkpoints import reference_model, save_checkpoint
from tests.runtime.weights.test_updates import assert_runs_as

MODULES = ["generation.vllm_generation", "trainer.early_trainer", "experimental.late_trainer"]
SOURCE = """
def is_vllm_available(min_version=None):
    return False

if is_vllm_available():
    import vllm
"""


@pytest.fixture
def small_trl(tmp_path, monkeypatch):
    for name in MODULES:
        file = tmp_path.joinpath("trl", *name.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True)
        file.write_text(SOURCE)
    (tmp_path / "trl" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())

    def take_trl():
        return {x: sys.modules.pop(x) for x in list(sys.modules) if x.split(".")[0] == "trl"}

    real = take_trl()
    yield
    take_trl()
    sys.modules.update(real)


def test_the_installed_engine_takes_a_trainers_weights(tiny, tmp_path, small_trl):
    retrained = save_checkpoint("qwen3", tmp_path / "retrained", seed=1)
    importlib.import_module("trl.trainer.early_trainer")
    stepgraph.trl.install()

    generation, *trainers = [importlib.import_module(f"trl.{name}") for name in MODULES]
    for module in (generation, *trainers):
        assert module.SamplingParams is SamplingParams
        assert module.StructuredOutputsParams is StructuredOutputsParams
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
