"""Sleep and weight updates on models with recurrent layers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import RECURRENT, logprob_errors, reference_model, save_checkpoint
from tests.engines import DEVICE, engine_of, greedy, prompts_of, run, small_llm
from tests.marks import slow

PROMPT = prompts_of(85)
FLOAT32_WEIGHTS = (".A_log", ".dt_bias", ".D")


def cached_tokens(llm, folder):
    """Of a prompt that leaves a snapshot. The engine must run as the checkpoint in `folder`."""
    (output,) = run(llm, PROMPT, greedy(4, logprobs=1))
    assert logprob_errors(folder, output).max() < 2e-3
    return output.num_cached_tokens


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("granite-h-dense")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_checkpoint("granite-h-dense", tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="module")
def shared(folder):
    with small_llm(folder, enable_sleep_mode=True) as llm:
        yield llm


@pytest.fixture
def engine(shared, folder):
    shared.wake_up()
    shared.reload_weights(folder)
    return shared


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_releases_the_state_with_the_kv_cache_and_forgets_snapshots(engine, folder, level):
    assert [cached_tokens(engine, folder) for _ in range(2)] == [0, 64]
    engine.sleep(level)
    engine.wake_up(["weights"])
    if DEVICE == "cpu":
        assert not any(x.untyped_storage().nbytes() for x in engine_of(engine).cache.states.tensors)
    engine.wake_up()
    if level == 2:
        engine.reload_weights()
    assert [cached_tokens(engine, folder) for _ in range(2)] == [0, 64]


def test_a_stream_goes_on_after_sleep(engine):
    whole = "".join(engine.stream(PROMPT[0], greedy(30)))
    stream = engine.stream(PROMPT[0], greedy(30))
    start = next(stream)
    engine.sleep()
    engine.wake_up()
    assert start + "".join(stream) == whole


def test_after_level_2_the_float32_weights_are_missing_like_any_other(engine, trained):
    weights = dict(reference_model(trained).named_parameters())
    held_back = {x: weights.pop(x) for x in list(weights) if x.endswith(FLOAT32_WEIGHTS)}
    engine.sleep(2)
    engine.wake_up()
    engine.load_weights(weights)
    with pytest.raises(RuntimeError, match=r"lacks the weight layers\.0\.mixer\.A_log"):
        run(engine, PROMPT, greedy(1))
    engine.load_weights(held_back)
    engine.reload_weights()  # as TRL does; it keeps what was pushed
    cached_tokens(engine, trained)


def test_a_checkpoint_without_one_of_them_is_refused(engine, folder, trained, tmp_path):
    broken = shutil.copytree(trained, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    del weights["model.layers.2.mamba.dt_bias"]
    save_file(weights, broken / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks the weight layers\.2\.mixer\.dt_bias"):
        engine.reload_weights(broken)
    cached_tokens(engine, folder)


@pytest.mark.parametrize("name", [slow(name) for name in RECURRENT])
def test_dummy_weights_are_replaced_by_a_trainers_and_then_by_a_checkpoints(
    checkpoint, tmp_path, name
):
    folder = checkpoint(name)
    trained = save_checkpoint(name, tmp_path, seed=1)
    with small_llm(folder, load_format="dummy", enable_sleep_mode=True) as llm:
        (output,) = run(llm, PROMPT, greedy(4, logprobs=1))
        assert torch.tensor(output.outputs[0].logprobs.logprobs).isfinite().all()
        llm.sleep(2)
        llm.wake_up()
        for pair in reference_model(trained).state_dict().items():
            llm.load_weights([pair])
        llm.reload_weights()
        assert [cached_tokens(llm, trained) for _ in range(2)] == [0, 64]
        llm.update_config({"load_config": {"load_format": "auto"}})
        llm.reload_weights()
        assert cached_tokens(llm, folder) == 0


def test_an_update_of_one_float32_weight_drops_the_snapshots(engine, folder):
    cached_tokens(engine, folder)
    engine.load_weights({"model.layers.0.mamba.A_log": torch.ones(8)})
    (output,) = run(engine, PROMPT, greedy(4, logprobs=1))
    assert output.num_cached_tokens == 0
    assert logprob_errors(folder, output).max() > 2e-3
