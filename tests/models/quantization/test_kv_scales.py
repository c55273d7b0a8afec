"""A checkpoint's scales for an FP8 KV cache, from its files to the attention layers."""

import pytest
import torch

from stepgraph.models.registry import cached_layers
from tests.engines import engine_of
from tests.models.quantization.engines import (
    edited,
    expected_logprobs,
    explanation,
    fresh_logprobs,
    logprobs_of,
    quantized_llm,
    stored_scheme,
    stored_tensors,
)

ATTENTION = "model.layers.0.self_attn"
FP8_CACHE = {"kv_cache_dtype": "fp8"}
ADVICE = 'pass kv_cache_dtype="auto"'


def scales_of(llm):
    layers = cached_layers(engine_of(llm).model)
    return [None if x.kv_scales is None else x.kv_scales.tolist() for x in layers]


def in_attention(**values):
    """Tensors by name, with "__" for a dot."""
    return {f"{ATTENTION}.{key.replace('__', '.')}": torch.tensor(x) for key, x in values.items()}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("ct-fp8-kv", {}), ("modelopt-kv", {}), ("ct-fp8-kv", {"model_impl": "transformers"})],
)
def test_the_cache_rounds_as_the_library_does(name, arguments):
    expected = expected_logprobs(name)
    effect = (expected["fp8_cache_logits"] - expected["logits"]).abs().median()
    found = fresh_logprobs(name, quantize_activations=False, **FP8_CACHE, **arguments)
    assert (found - expected["fp8_cache_logits"]).abs().median() < effect / 4


def test_auto_keeps_the_models_dtype_and_says_that_the_scales_are_unused():
    with quantized_llm("ct-fp8-kv") as llm:
        assert engine_of(llm).plan.cache_dtype == torch.float32
        assert "only 'fp8' uses the checkpoint's scales" in explanation(llm)
        llm.load_weights(in_attention(k_scale=2.0))
        assert scales_of(llm) == [None]


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({}, None),
        (in_attention(k_scale=0.5, v_scale=[2.0], q_scale=4.0, k_zero_point=0), [0.5, 2.0]),
        (in_attention(kv_scale=0.5), [0.5, 0.5]),
        (in_attention(k_proj__k_scale=0.5, v_proj__v_scale=2.0), [0.5, 2.0]),
        (in_attention(attn__k_scale=0.5, attn__v_scale=2.0), [0.5, 2.0]),
        (in_attention(k_scale=[[[0.25]], [[0.5]]], v_scale=[[[2.0]], [[1.0]]]), [0.5, 2.0]),
        (in_attention(k_proj__output_scale=0.5, v_proj__output_scale=2.0), None),
    ],
    ids=["none", "AutoFP8", "one for both", "ModelOpt", "vLLM", "by head", "not for the cache"],
)
def test_each_spelling(tmp_path, tensors, expected):
    with quantized_llm(edited("fp8-tensor", tmp_path / "model", tensors), **FP8_CACHE) as llm:
        assert scales_of(llm) == [expected]


def test_early_compressed_tensors_has_them_as_output_scales(tmp_path):
    tensors = in_attention(k_proj__output_scale=0.5, v_proj__output_scale=2.0)
    tensors |= dict.fromkeys(in_attention(k_scale=0, v_scale=0))
    with quantized_llm(edited("ct-fp8-kv", tmp_path / "model", tensors), **FP8_CACHE) as llm:
        assert scales_of(llm) == [[0.5, 2.0]]


def test_mla_needs_only_the_keys_scale(tmp_path):
    folder = edited("fp8-deepseek", tmp_path / "model", in_attention(k_scale=0.5))
    with quantized_llm(folder, **FP8_CACHE) as llm:
        assert [scales[0] for scales in scales_of(llm)] == [0.5, 1.0]


@pytest.mark.parametrize("mode", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_a_checkpoint_that_quantizes_only_the_cache(tmp_path, mode):
    stored = stored_tensors("ct-fp8-kv")
    plain = {}
    for key in (key for key in stored if key.endswith(".weight_scale")):
        weight = key.removesuffix("_scale")
        plain |= {key: None, weight: stored[weight].float() * stored[key].float()}
    scheme = stored_scheme("ct-fp8-kv") | {"config_groups": {}, "format": "dense"}
    folder = edited("ct-fp8-kv", tmp_path / "model", plain, quantization_config=scheme)
    found = fresh_logprobs(folder, compilation_config=mode, **FP8_CACHE)
    assert (found - expected_logprobs("ct-fp8-kv")["fp8_cache_logits"]).abs().median() < 0.02


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (in_attention(k_scale=0.0, v_scale=1.0), "k_scale must be positive and finite"),
        (in_attention(k_scale=1.0, v_scale=torch.inf), "v_scale must be positive and finite"),
        (in_attention(k_scale=1.0), "lacks its v_scale"),
        (in_attention(kv_scale=1.0, k_zero_point=3), r"with offsets .*k_zero_point"),
        (in_attention(kv_scale=1.0, k_proj__k_bias=0.1), r"with offsets .*k_bias"),
    ],
)
def test_bad_scales_are_named_and_the_models_dtype_needs_none(tmp_path, tensors, message):
    folder = edited("fp8-tensor", tmp_path / "model", tensors)
    with pytest.raises(ValueError, match=f"{message}.*{ADVICE}"):
        quantized_llm(folder, **FP8_CACHE)
    assert torch.equal(fresh_logprobs(folder), fresh_logprobs("fp8-tensor"))


def test_a_scale_of_no_layer_is_named(tmp_path):
    tensors = {"model.layers.7.self_attn.k_scale": torch.tensor(1.0)}
    with pytest.raises(ValueError, match=r"7\.self_attn\.k_scale is a KV cache scale of no"):
        quantized_llm(edited("fp8-tensor", tmp_path / "model", tensors), **FP8_CACHE)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"type": "int", "num_bits": 8}, "type='int'"),
        ({"type": "float", "num_bits": 4}, "num_bits=4"),
        ({"type": "float", "dynamic": True}, "dynamic=True"),
        ("NVFP4", "kv_cache_scheme='NVFP4'"),
    ],
)
def test_scales_for_another_kind_of_cache_are_refused(scheme, message):
    overrides = {"quantization_config": stored_scheme("modelopt-kv") | {"kv_cache_scheme": scheme}}
    with pytest.raises(ValueError, match=f"{message}.*{ADVICE}"):
        quantized_llm("modelopt-kv", hf_overrides=overrides, **FP8_CACHE)


def test_updates_and_sleep_keep_the_scales_right(tmp_path):
    without = edited("ct-fp8-kv", tmp_path / "a", dict.fromkeys(in_attention(k_scale=0, v_scale=0)))
    with quantized_llm("ct-fp8-kv", enable_sleep_mode=True, **FP8_CACHE) as llm:
        loaded = scales_of(llm)
        expected = logprobs_of(llm)
        llm.load_weights(in_attention(v_scale=1e-4))
        assert scales_of(llm) == [[loaded[0][0], pytest.approx(1e-4)]]
        assert not torch.equal(logprobs_of(llm), expected)
        llm.sleep(2), llm.wake_up()
        llm.reload_weights()
        llm.sleep(1), llm.wake_up()
        assert torch.equal(logprobs_of(llm), expected)
        llm.reload_weights(without)
        assert scales_of(llm) == [[1.0, 1.0]]


def test_dummy_weights_have_the_scales_that_the_config_declares():
    with quantized_llm("modelopt-kv", load_format="dummy", **FP8_CACHE) as llm:
        assert scales_of(llm) == [[1.0, 1.0]]
        llm.load_weights(stored_tensors("modelopt-kv"))
        assert torch.equal(logprobs_of(llm), fresh_logprobs("modelopt-kv", **FP8_CACHE))


def test_dummy_weights_take_scales_that_the_config_does_not_declare():
    with quantized_llm("fp8-tensor", load_format="dummy", **FP8_CACHE) as llm:
        llm.load_weights(in_attention(kv_scale=2.0))
        assert scales_of(llm) == [[2.0, 2.0]]


def test_an_engine_without_scales_refuses_new_ones():
    with (
        quantized_llm("fp8-tensor", **FP8_CACHE) as llm,
        pytest.raises(ValueError, match="was loaded without KV cache scales"),
    ):
        llm.load_weights(in_attention(kv_scale=2.0))
