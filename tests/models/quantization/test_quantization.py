"""Checkpoints that each format's own library quantized, against what that library dequantizes."""

import inspect
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stepgraph.compile.passes import PASSES
from stepgraph.models.config import ModelConfig
from stepgraph.models.quantization.schemes import find_scheme
from tests.checkpoints import QUANTIZED_CHECKPOINTS, logprob_errors
from tests.engines import engine_of, greedy, prompts_of, run, small_llm, tokens_of
from tests.models.quantization.engines import (
    NAMES,
    SMALL,
    edited,
    expected_logprobs,
    fresh_logprobs,
    logprobs_of,
    quantized_layers,
    quantized_llm,
    stored_scheme,
    stored_tensors,
)

LAYER = "model.layers.0.self_attn.k_proj"
WITH_LOGPROBS = greedy(8, logprobs=3, prompt_logprobs=2)


def errors_of(name, **arguments):
    """With only the weights quantized."""
    with quantized_llm(name, quantize_activations=False, **arguments) as llm:
        assert quantized_layers(llm)
        return (logprobs_of(llm) - expected_logprobs(name)["logits"]).abs()


@pytest.mark.parametrize("name", NAMES)
def test_each_format_gives_its_librarys_logprobs(name):
    assert errors_of(name).max() < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gptq-moe", marks=pytest.mark.slow),
        pytest.param("fp8-deepseek", marks=pytest.mark.slow),
        pytest.param("auto-round", marks=pytest.mark.slow),
        pytest.param("awq", marks=pytest.mark.gpu),
        pytest.param("gptq-int8", marks=pytest.mark.gpu),
        pytest.param("gptq-int8-moe", marks=pytest.mark.gpu),
    ],
)
def test_compiled_and_fused_in_sixteen_bits(name):
    config = {"pass_config": dict.fromkeys(PASSES, True)}
    assert errors_of(name, dtype="float16", compilation_config=config).median() < 0.02


def test_on_transformers_own_code():
    assert errors_of("gptq-act-order", model_impl="transformers").max() < 1e-3


@pytest.mark.parametrize("name", ["gptq-act-order", "modelopt-kv", "modelopt-channel"])
def test_a_scheme_in_a_file_of_its_own(tmp_path, name):
    assert errors_of(edited(name, tmp_path / "model", quantization_config=None)).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "removed", "added"),
    [
        ("modelopt-kv", "quant_method", {}),
        ("auto-round", "packing_format", {}),
        ("auto-round-awq", "packing_format", {"backend": "auto_round:auto_awq"}),
    ],
)
def test_the_configs_of_earlier_versions(tmp_path, name, removed, added):
    scheme = {key: x for key, x in stored_scheme(name).items() if key != removed} | added
    assert errors_of(edited(name, tmp_path / "model", quantization_config=scheme)).max() < 1e-3


def test_each_of_autorounds_layers_has_the_settings_of_its_override():
    with quantized_llm("auto-round") as llm:
        weights = {name: held.as_weight() for name, held in quantized_layers(llm).items()}
        assert "auto-round, 4- and 8-bit weights" in repr(llm)
    assert {name: (x.format, x.group_size) for name, x in weights.items()} == {
        "qkv_proj": ("int4", 32),
        "gate_up_proj": ("int8", 32),
        "down_proj": ("int4", 64),
    }


def test_layers_that_run_as_one_gemm_must_have_the_same_bits(tmp_path):
    four_bits = {
        key: x for key, x in stored_tensors("auto-round-asymmetric").items() if LAYER in key
    }
    eight_bits = {key: x for key, x in stored_tensors("gptq-int8").items() if LAYER in key}
    assert four_bits.keys() < eight_bits.keys()
    folder = edited("auto-round", tmp_path / "model", {key: eight_bits[key] for key in four_bits})
    with pytest.raises(ValueError, match="k_proj differs in its bits"):
        quantized_llm(folder)


@pytest.mark.parametrize(
    ("filename", "base_name"),
    [
        ("gptq_model-4bit-32g.safetensors", None),
        ("gptq_model-4bit-32g.bin", None),
        ("gptq_model-4bit-32g.safetensors", "renamed since"),
        ("mine.v2.safetensors", "mine.v2"),
    ],
)
def test_autogptqs_file_names(tmp_path, filename, base_name):
    folder = edited("gptq", tmp_path / "model", quantization_config=None)
    fields = json.loads((folder / "quantize_config.json").read_text())
    fields["model_file_base_name"] = base_name
    (folder / "quantize_config.json").write_text(json.dumps(fields))
    (folder / "model.safetensors").unlink()
    save = save_file if filename.endswith(".safetensors") else torch.save
    save(stored_tensors("gptq"), folder / filename)
    assert errors_of(folder).max() < 1e-3
    other_format = "pt" if save is save_file else "safetensors"
    with pytest.raises(ValueError, match="whole or sharded"):
        quantized_llm(folder, load_format=other_format)


def test_a_base_name_cannot_leave_the_checkpoint(tmp_path):
    scheme = stored_scheme("gptq") | {"model_file_base_name": "../model"}
    folder = edited("gptq", tmp_path / "model", quantization_config=scheme)
    (folder / "model.safetensors").rename(tmp_path / "model.safetensors")
    (folder / "quantize_config.json").unlink()
    with pytest.raises(ValueError, match="model_file_base_name must be a file of the checkpoint"):
        quantized_llm(folder)


def test_one_unquantized_part_of_a_merged_layer(tmp_path, caplog):
    folder = shutil.copytree(QUANTIZED_CHECKPOINTS / "ct-fp8-channel", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    scale = weights.pop(f"{LAYER}.weight_scale").float()
    weights[f"{LAYER}.weight"] = weights[f"{LAYER}.weight"].float() * scale
    save_file({name: x.clone() for name, x in weights.items()}, folder / "model.safetensors")
    assert errors_of(folder).max() < 1e-3
    assert "dequantizing layers.0.self_attn.q_proj and 1 more" in caplog.text


def weight_bytes(llm):
    layers = engine_of(llm).model.layers
    return sum(x.nbytes for x in (*layers.parameters(), *layers.buffers()))


@pytest.mark.parametrize(
    ("scheme", "fraction"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 0.53),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 0.27),
        ({"quant_method": "gptq", "bits": 8, "group_size": 128}, 0.53),
    ],
)
def test_weights_stay_quantized(tiny, scheme, fraction):
    sizes = []
    for fields in ({}, {"quantization_config": scheme}):
        wide = {"hidden_size": 256, "intermediate_size": 512} | fields
        with small_llm(tiny, load_format="dummy", dtype="float16", hf_overrides=wide) as llm:
            assert run(llm, prompts_of(5), greedy(2))[0].outputs[0].finish_reason == "length"
            sizes.append(weight_bytes(llm))
    assert sizes[1] < fraction * sizes[0]


@pytest.mark.parametrize("name", ["gpt2", "granitemoe", "gpt-neox"])
def test_quantizing_while_loading_equals_rounding_each_row(checkpoint, tmp_path, name):
    rounded = shutil.copytree(checkpoint(name), tmp_path / name)
    weights = load_file(rounded / "model.safetensors")
    for key, x in weights.items():
        if x.ndim > 1 and ("layers." in key or ".h." in key) and "router" not in key:
            scale = x.abs().amax(0 if name == "gpt2" else -1, keepdim=True) / 448
            weights[key] = (x / scale).to(torch.float8_e4m3fn).float() * scale
    save_file(weights, rounded / "model.safetensors", {"format": "pt"})
    with small_llm(checkpoint(name), quantization="fp8", quantize_activations=False) as llm:
        (output,) = run(llm, prompts_of(30), WITH_LOGPROBS)
    assert (
        logprob_errors(rounded, output).max()
        < 0.02
        < logprob_errors(checkpoint(name), output).max()
    )


@pytest.mark.parametrize("mode", [0, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gemma2", "deepseek-v2-lite"])
def test_a_float8_cache_holds_twice_as_much_and_stays_close(checkpoint, name, mode):
    blocks, prompts = [], prompts_of(70, 9)
    for kind in ("auto", "fp8"):
        options = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**20, "kv_cache_dtype": kind}
        with small_llm(
            checkpoint(name), compilation_config=mode * (kind == "fp8"), **options
        ) as llm:
            outputs = run(llm, prompts, WITH_LOGPROBS)
            blocks.append(engine_of(llm).core.scheduler.pool.num_blocks)
    assert blocks[1] // 2 == blocks[0]
    assert max(logprob_errors(checkpoint(name), x).median() for x in outputs) < 0.1


def test_the_checkpoints_own_method_may_be_named():
    prompt, results = {"prompt_token_ids": [5, 6]}, []
    for asked in (None, "awq_marlin"):
        with small_llm(QUANTIZED_CHECKPOINTS / "awq", quantization=asked, **SMALL) as llm:
            results.append(tokens_of(run(llm, prompt, greedy(3))))
    assert results[0] == results[1]
    with pytest.raises(ValueError, match="'fp8', but the checkpoint is quantized with awq"):
        small_llm(QUANTIZED_CHECKPOINTS / "awq", quantization="fp8", **SMALL)


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}


def int_weights(bits):
    weights = {"type": "int", "num_bits": bits, "strategy": "channel"}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with 'bitsandbytes'.*known: auto-round"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with bits=3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "format='marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 96}, "groups of 96"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version='GEMV'"),
        ({"quant_method": "awq", "bits": 4, "backend": "llm-awq"}, "backend='llm-awq'"),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up": {"bits": 2}}},
            "dynamic.*bits=2",
        ),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        (AUTO_ROUND | {"bits": 2}, "auto-round with bits=2"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits=8"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (AUTO_ROUND | {"backend": "auto_round:gptq:marlin"}, "backend='auto_round:gptq:marlin'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (AUTO_ROUND | {"spinquant_config": {"r3": True}}, "spinquant_config"),
        (AUTO_ROUND | {"extra_config": {".*up": {"bits": 3}}}, r"has '\.\*up' with bits=3"),
        (AUTO_ROUND | {"extra_config": {"a": {"group_size": 16}}}, "has 'a' with groups of 16"),
        (AUTO_ROUND | {"bits": 8, "packing_format": "auto_round:auto_awq"}, "awq with bits=8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors"}, "neither weights nor the KV cache"),
        (int_weights(2), "compressed-tensors with int2"),
        (int_weights(4) | {"transform_config": {"config_groups": 1}}, "transform_config"),
        (int_weights(4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (None, "quantization='awq' needs a checkpoint that is quantized so"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(tiny, scheme, message):
    asked = None if scheme else "awq"
    with pytest.raises(ValueError, match=message):
        small_llm(tiny, hf_overrides={"quantization_config": scheme}, quantization=asked)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("scales", lambda x: None, "k_proj as gptq, 4-bit weights: it lacks 'scales'"),
        ("qweight", lambda x: x[:, :8], r"k_proj.*shape \[8, 64\], not \[32, 64\]"),
        ("g_idx", lambda x: x.roll(1), "k_proj differs in its bits, groups or activation order"),
        ("g_idx", lambda x: x * 0, "k_proj.*groups of inputs are not all one size"),
        ("bias", lambda x: x + 1, "unexpected weight layers.0.self_attn.k_proj.bias"),
    ],
)
def test_a_broken_layer_is_named(tmp_path, suffix, change, message):
    folder = shutil.copytree(QUANTIZED_CHECKPOINTS / "gptq-act-order", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights[f"{LAYER}.{suffix}"] = change(weights[f"{LAYER}.{suffix}"])
    kept = {
        name: x.clone(memory_format=torch.contiguous_format)
        for name, x in weights.items()
        if x is not None
    }
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        small_llm(folder, **SMALL)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("ct-int4-asymmetric", "weight_zero_point"), ("ct-int4-act-order", "weight_g_idx")],
)
def test_tensors_that_the_config_promises_must_be_there(tmp_path, name, suffix):
    folder = shutil.copytree(QUANTIZED_CHECKPOINTS / name, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    kept = {key: x.clone() for key, x in weights.items() if not key.endswith(suffix)}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"lacks '{suffix}'"):
        small_llm(folder, **SMALL)


CHECKED_FIELDS = {
    *("quant_method", "bits", "group_size", "desc_act", "format", "zero_point", "backend"),
    *("weight_block_size", "config_groups", "quantization_status"),
    *("activation_scheme", "activation_scale_ub", "kv_cache_scheme"),
}
FIELDS_THAT_THE_TENSORS_SHOW = {
    *("sym", "scale_fmt", "ignore", "modules_to_convert", "modules_to_not_convert"),
    *("block_name_to_quantize", "modules_in_block_to_quantize"),
}
FIELDS_OF_CALIBRATION_OR_KERNELS = {
    *("tokenizer", "dataset", "damp_percent", "act_group_aware", "true_sequential", "meta"),
    *("model_seqlen", "module_name_preceding_first_block", "batch_size", "pad_token_id"),
    *("max_input_length", "cache_block_outputs", "global_compression_ratio", "run_compressed"),
    *("dequantize", "use_optimized_inference"),
}


@pytest.mark.parametrize(
    "name", ["GPTQ", "Awq", "FineGrainedFP8", "FbgemmFp8", "CompressedTensors", "AutoRound"]
)
def test_each_field_of_transformers_quantization_configs_is_known(name):
    fields = inspect.signature(getattr(transformers, f"{name}Config").__init__).parameters
    known = CHECKED_FIELDS | FIELDS_THAT_THE_TENSORS_SHOW | FIELDS_OF_CALIBRATION_OR_KERNELS
    assert fields.keys() - known <= {"self", "kwargs"}


def test_quantized_tensors_without_their_config_are_never_taken_for_plain_ones(tmp_path):
    folder = shutil.copytree(QUANTIZED_CHECKPOINTS / "fp8-block", tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": None}))
    for asked in (None, "fp8"):
        with pytest.raises(ValueError, match=r"is quantized|unexpected weight"):
            small_llm(folder, quantization=asked, **SMALL)


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        ("auto-round", "auto"),
        ("auto-round", "auto_round:gptq"),
        ("auto-round", "auto_round:gptq:exllamav2"),
        ("auto-round", "gptq:tritonv2"),
        ("auto-round-awq", "auto_round:awq"),
        ("auto-round-awq", "awq:gemm"),
    ],
)
def test_auto_rounds_other_names_for_its_packings(tmp_path, name, packing):
    scheme = stored_scheme(name) | {"packing_format": packing}
    folder = edited(name, tmp_path / "model", quantization_config=scheme)
    assert torch.equal(fresh_logprobs(folder), fresh_logprobs(name))


def test_auto_rounds_symmetric_export_as_awq(tmp_path):
    scheme = stored_scheme("auto-round-awq") | {"quant_method": "awq", "zero_point": False}
    folder = edited("auto-round-awq", tmp_path / "model", quantization_config=scheme)
    assert torch.equal(fresh_logprobs(folder), fresh_logprobs("auto-round-awq"))


def in_capitals(fields):
    """With the values that name a format or a strategy in upper case."""
    names = ("format", "checkpoint_format", "type", "strategy", "actorder", "activation_scheme")
    return {
        key: in_capitals(x) if isinstance(x, dict) else x.upper() if key in names and x else x
        for key, x in fields.items()
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_scheme_is_the_same_in_upper_case(name):
    fields = json.loads((QUANTIZED_CHECKPOINTS / name / "config.json").read_text())
    scheme = fields.get("quantization_config") or {"quant_method": "gptq", "bits": 4}
    scheme |= {"checkpoint_format": "gptq_v2"} if scheme["quant_method"] == "gptq" else {}
    lower, upper = (ModelConfig({"quantization_config": x}) for x in (scheme, in_capitals(scheme)))
    assert find_scheme(upper, None) == find_scheme(lower, None)


def test_a_scheme_that_no_layer_has_is_reported(tiny, caplog):
    stale = {"quantization_config": {"quant_method": "fp8"}}
    with small_llm(tiny, hf_overrides=stale):
        assert "no layer of the checkpoint is quantized" in caplog.text
    for asked in ({"quantization": "fp8"}, {"quantize_activations": True}):
        with pytest.raises(ValueError, match=r"no layer of the checkpoint.*hf_overrides"):
            small_llm(tiny, hf_overrides=stale, **asked)


def test_a_config_group_for_fp8_attention_changes_nothing(tmp_path):
    scheme = stored_scheme("ct-fp8-kv")
    scheme["config_groups"]["attention"] = {
        "targets": ["LlamaAttention"],
        "weights": None,
        "input_activations": scheme["kv_cache_scheme"],
        "format": "dense",
    }
    q_scale = {"model.layers.0.self_attn.q_scale": torch.tensor([0.1])}
    folder = edited("ct-fp8-kv", tmp_path / "model", q_scale, quantization_config=scheme)
    found = fresh_logprobs(folder, kv_cache_dtype="fp8")
    assert torch.equal(found, fresh_logprobs("ct-fp8-kv", kv_cache_dtype="fp8"))


@pytest.mark.parametrize("name", ["ct-int4", "ct-int4-moe"])
def test_bfloat16_scales_replace_dummy_ones(name):
    with quantized_llm(name, load_format="dummy") as llm:
        llm.update_config({"load_format": "auto"})
        llm.reload_weights()
        torch.testing.assert_close(logprobs_of(llm), fresh_logprobs(name))


def test_an_update_whose_scales_would_be_rounded_is_refused():
    tensors = {key: x for key, x in stored_tensors("ct-int4").items() if "o_proj" in key}
    finer = {key: x.float() for key, x in tensors.items() if key.endswith("weight_scale")}
    with quantized_llm("ct-int4") as llm, pytest.raises(ValueError, match=r"float32.*rounded"):
        llm.load_weights(tensors | finer)


def test_one_target_may_be_a_string(tmp_path):
    scheme = stored_scheme("ct-int4")
    for group in scheme["config_groups"].values():
        group["targets"] = "Linear"
    folder = edited("ct-int4", tmp_path / "model", quantization_config=scheme)
    assert torch.equal(fresh_logprobs(folder), fresh_logprobs("ct-int4"))


def test_a_config_group_without_weights_is_refused_by_its_targets(tmp_path):
    scheme = stored_scheme("ct-int4")
    scheme["config_groups"]["attention"] = {"targets": ["LlamaAttention"], "weights": None}
    with pytest.raises(ValueError, match=r"quantizes no weights.*LlamaAttention"):
        quantized_llm(edited("ct-int4", tmp_path / "model", quantization_config=scheme))


def test_modelopts_file_may_say_that_nothing_is_quantized(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    fields = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": None}}
    (folder / "hf_quant_config.json").write_text(json.dumps(fields))
    with small_llm(folder) as llm:
        assert not quantized_layers(llm)
