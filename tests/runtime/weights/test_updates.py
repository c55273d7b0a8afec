import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoints import (
    QUANTIZED_CHECKPOINTS,
    logprob_errors,
    randomized,
    reference_model,
    save_checkpoint,
)
from tests.engines import (
    DEVICE,
    engine_of,
    greedy,
    prepare_requests,
    prompts_of,
    run,
    small_llm,
    tokens_of,
)

REQUESTS = prompts_of(40, 5), greedy(6, logprobs=1)
NORM = "model.norm.weight"
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
}


def assert_runs_as(llm, folder):
    assert max(logprob_errors(folder, output).max() for output in run(llm, *REQUESTS)) < 1e-3


@pytest.fixture
def engine(tiny):
    with small_llm(tiny) as llm:
        yield llm


@pytest.mark.parametrize(
    "name", ["qwen3", "gpt2", "opt-350m", "granitemoe", "mixtral", "deepseek-v3", "gpt-neox"]
)
def test_a_trainers_tensors_pushed_one_at_a_time_become_the_model(checkpoint, tmp_path, name):
    other = save_checkpoint(name, tmp_path, seed=1)
    with small_llm(checkpoint(name)) as llm:
        run(llm, *REQUESTS)  # leaves prefixes and graphs
        for pair in reference_model(other).state_dict().items():
            llm.load_weights([(pair[0], pair[1].to(DEVICE))])
        assert_runs_as(llm, other)


def test_reloading_follows_the_path_and_the_config(engine, tiny, retrained):
    engine.reload_weights(retrained)
    engine.load_weights({NORM: torch.zeros(64)})
    assert engine.collective_rpc("reload_weights") == [None]
    assert_runs_as(engine, retrained)
    engine.collective_rpc("update_config", args=({"model_config": {"model": str(tiny)}},))
    engine.reload_weights()
    assert_runs_as(engine, tiny)
    pairs = reference_model(retrained).named_parameters()
    engine.collective_rpc("load_weights", kwargs={"weights": pairs})
    assert_runs_as(engine, retrained)


def test_an_engine_can_start_on_dummy_weights_and_read_real_ones_later(tiny):
    with small_llm(tiny, load_format="dummy") as llm:
        with pytest.raises(ValueError, match="update_config"):
            llm.reload_weights()
        llm.update_config({"load_config": {"load_format": "auto"}})
        llm.reload_weights()
        assert_runs_as(llm, tiny)


def test_what_is_refused_changes_nothing(engine, tiny, retrained, tmp_path):
    run(engine, *REQUESTS)
    good, buffer = (NORM, torch.zeros(64)), torch.zeros(64)
    reused = ((f"model.layers.{n}.input_layernorm.weight", buffer.fill_(0.3 + n)) for n in range(2))
    for pairs, message in [
        ([good, ("model.nrom.weight", buffer)], "nearest known one is 'norm.weight'"),
        ([good, ("model.layers.0.self_attn.k_proj.weight", buffer)], r"has shape \[64\], not"),
        ([good, (NORM, buffer.to("meta"))], "without values"),
        ([good, (NORM, buffer.int())], "torch.int32"),
        (good, "a .name, tensor. pair"),
        (reused, "one call at a time"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.load_weights(pairs)

    other = shutil.copytree(retrained, tmp_path / "other")
    config, weights = json.loads((other / "config.json").read_text()), "model.safetensors"
    for change, message in [
        ({"rms_norm_eps": 0.1}, "another rms_norm_eps,"),
        ({"rope_parameters": {"rope_theta": 9.0}}, "another rope_parameters,"),
        ({"hidden_act": "relu"}, "another hidden_act,"),
        ({"max_position_embeddings": 100}, "another max_position_embeddings,"),
    ]:
        (other / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=message):
            engine.reload_weights(other)
    (other / "config.json").write_text(json.dumps(config))
    save_file(
        {k: x for k, x in load_file(retrained / weights).items() if k != NORM}, other / weights
    )
    with pytest.raises(ValueError, match=r"lacks the weight norm\.weight"):
        engine.reload_weights(other)
    with pytest.raises(ValueError, match="'dtype' cannot change"):
        engine.update_config({"model_config": {"dtype": "float16"}})
    with pytest.raises(ValueError, match="the worker has no method 'close'"):
        engine.collective_rpc("close")

    assert run(engine, *REQUESTS)[0].num_cached_tokens == 32
    assert_runs_as(engine, tiny)


def with_config(source, folder, change):
    """A copy of a checkpoint, whose config has passed through `change`."""
    path = shutil.copytree(source, folder) / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    return folder


def test_a_fine_tune_that_differs_in_harmless_fields_is_reloaded(engine, retrained, tmp_path):
    harmless = {
        "architectures": ["FSDPQwen3ForCausalLM"],
        "_name_or_path": "runs/7",
        "transformers_version": "4.51.0",
        "dtype": "bfloat16",
        "unsloth_version": "2025.9.1",
        "use_cache": False,
        "attention_dropout": 0.1,
        "pad_token_id": 3,
        "max_position_embeddings": 1024,
    }
    engine.reload_weights(with_config(retrained, tmp_path / "tuned", lambda x: x | harmless))
    assert_runs_as(engine, retrained)


@pytest.mark.parametrize("name", ["qwen3", "llama-yarn", "gemma2"])
def test_a_checkpoint_that_transformers_saved_again_is_reloaded(checkpoint, tmp_path, name):
    def as_published(config):
        """In the layout of transformers 4, and without some defaults."""
        rope = config.pop("rope_parameters")
        config["rope_theta"] = int(rope.pop("rope_theta"))
        kind = rope.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
        config["torch_dtype"] = config.pop("dtype")
        defaults = ("layer_types", "attention_bias", "mlp_bias", "hidden_act")
        return {name: value for name, value in config.items() if name not in defaults}

    published = with_config(checkpoint(name), tmp_path / "published", as_published)
    tuned = randomized(AutoModelForCausalLM.from_pretrained(published), seed=1)
    tuned.save_pretrained(tmp_path / "tuned")
    with small_llm(published) as llm:
        llm.reload_weights(tmp_path / "tuned")
        assert_runs_as(llm, tmp_path / "tuned")


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("mixtral", "num_experts_per_tok", 3),
        ("gemma2", "hidden_activation", "relu"),
        ("gemma3", "rope_parameters", GEMMA3_ROPE),
        ("gpt-neox", "hidden_act", "relu"),
        ("deepseek-v2", "topk_method", "greedy"),
    ],
)
def test_a_reload_names_the_field_that_makes_another_model(
    checkpoint, tmp_path, name, field, value
):
    other = with_config(checkpoint(name), tmp_path / "other", lambda x: x | {field: value})
    with small_llm(checkpoint(name)) as llm, pytest.raises(ValueError, match=f"another {field},"):
        llm.reload_weights(other)


def test_a_reload_compares_how_weights_are_quantized_and_not_the_quantizers_notes(tmp_path):
    folder = QUANTIZED_CHECKPOINTS / "gptq"

    def quantized(name, **fields):
        def change(config):
            return config | {"quantization_config": config["quantization_config"] | fields}

        return with_config(folder, tmp_path / name, change)

    with small_llm(folder, skip_tokenizer_init=True, max_model_len=32) as llm:
        llm.reload_weights(quantized("notes", damp_percent=0.5))
        with pytest.raises(ValueError, match="another quantization_config"):
            llm.reload_weights(quantized("zeros", checkpoint_format="gptq_v2"))


def test_tied_weights_that_differ_are_refused(checkpoint):
    with small_llm(checkpoint("gpt2")) as llm, pytest.raises(ValueError, match="ties the two"):
        ones = torch.ones(517, 64)
        llm.load_weights({"transformer.wte.weight": ones, "lm_head.weight": 2 * ones})


def test_a_running_request_goes_on_under_the_new_weights(engine, retrained):
    (request,) = prepare_requests(engine, prompts_of(40), greedy(20))
    driver = engine_of(engine).driver
    driver.submit([request])
    driver.run_until(lambda: request.metrics.first_token_time)
    engine.reload_weights(retrained)
    known = request.sequences[0].tokens.tolist()
    driver.run_until(lambda: request.finished)
    (rest,) = tokens_of(run(engine, {"prompt_token_ids": known, "cache_salt": "x"}, greedy(20)))
    assert request.sequences[0].tokens.tolist() == (known + rest)[:60]


def test_an_engine_that_quantized_on_loading_quantizes_what_is_pushed(tiny, retrained):
    with small_llm(retrained, quantization="fp8") as llm:
        expected = run(llm, *REQUESTS)
    with small_llm(tiny, quantization="fp8") as llm:
        for pair in reference_model(retrained).named_parameters():
            llm.load_weights([pair])
        assert [x.outputs for x in run(llm, *REQUESTS)] == [x.outputs for x in expected]


@pytest.mark.parametrize("name", ["gptq-act-order", "awq-moe", "fp8-deepseek"])
def test_quantized_checkpoints_come_back_after_a_level_2_sleep(name):
    folder = QUANTIZED_CHECKPOINTS / name
    requests = ({"prompt_token_ids": [3, 4, 5]}, REQUESTS[1])
    with small_llm(
        folder, skip_tokenizer_init=True, max_model_len=32, enable_sleep_mode=True
    ) as llm:
        expected = run(llm, *requests)[0].outputs
        llm.sleep(2), llm.wake_up()
        with pytest.raises(ValueError, match="all its quantized tensors"):
            llm.load_weights({"model.layers.0.self_attn.o_proj.weight": torch.zeros(64, 64)})
        llm.reload_weights()
        assert run(llm, *requests)[0].outputs == expected


def test_a_reload_after_a_level_2_sleep_brings_saved_buffers_and_obeys_the_config(
    checkpoint, tmp_path
):
    first, other = checkpoint("deepseek-v3"), save_checkpoint("deepseek-v3", tmp_path, seed=1)
    with small_llm(first, enable_sleep_mode=True) as llm:
        llm.sleep(2), llm.wake_up()
        llm.load_weights(reference_model(first).named_parameters())
        llm.update_config({"model": other})
        llm.reload_weights()
        assert_runs_as(llm, other)
