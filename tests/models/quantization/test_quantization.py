"""Checkpoints that each format's own library quantized, against what that library dequantizes."""

import inspect
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stepgraph.compile.passes import PASSES
from tests.checkpoints import QUANTIZED_CHECKPOINTS, logprob_errors
from tests.engines import engine_of, greedy, prompts_of, run, small_llm, tokens_of

NAMES = sorted(path.parent.name for path in QUANTIZED_CHECKPOINTS.glob("*/config.json"))
SMALL = {"max_model_len": 64, "skip_tokenizer_init": True, "max_logprobs": -1}
LAYER = "model.layers.0.self_attn.k_proj"
WITH_LOGPROBS = greedy(8, logprobs=3, prompt_logprobs=2)


def errors_of(name, **arguments):
    """Of every logprob after a prompt, and after its last token as a step of its own."""
    expected = load_file(QUANTIZED_CHECKPOINTS / name / "expected.safetensors")
    with small_llm(
        QUANTIZED_CHECKPOINTS / name, max_num_batched_tokens=23, **SMALL | arguments
    ) as llm:
        prompt = {"prompt_token_ids": expected["tokens"]}
        (output,) = run(llm, prompt, greedy(1, logprobs=-1, prompt_logprobs=-1))
        model = engine_of(llm).model
    assert any(x.dtype in (torch.int32, torch.float8_e4m3fn) for x in model.buffers())
    found = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    ours = torch.tensor([[entry[token].logprob for token in sorted(entry)] for entry in found])
    return (ours - expected["logits"].log_softmax(-1)).abs()


@pytest.mark.parametrize("name", NAMES)
def test_each_format_gives_its_librarys_logprobs(name):
    assert errors_of(name).max() < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gptq-moe", marks=pytest.mark.slow),
        pytest.param("fp8-deepseek", marks=pytest.mark.slow),
        pytest.param("awq", marks=pytest.mark.gpu),
    ],
)
def test_compiled_and_fused_in_sixteen_bits(name):
    config = {"pass_config": dict.fromkeys(PASSES, True)}
    assert errors_of(name, dtype="float16", compilation_config=config).median() < 0.02


def test_on_transformers_own_code():
    assert errors_of("gptq-act-order", model_impl="transformers").max() < 1e-3


def test_a_scheme_in_a_file_of_its_own(tmp_path):
    folder = shutil.copytree(QUANTIZED_CHECKPOINTS / "gptq-act-order", tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    del fields["quantization_config"]
    (folder / "config.json").write_text(json.dumps(fields))
    assert errors_of(folder).max() < 1e-3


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
    with small_llm(checkpoint(name), quantization="fp8") as llm:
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


def int_weights(bits):
    weights = {"type": "int", "num_bits": bits, "strategy": "channel"}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with 'bitsandbytes'.*known: awq"),
        ({"quant_method": "gptq", "bits": 8}, "gptq with bits=8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "format='marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 96}, "groups of 96"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version='GEMV'"),
        ({"quant_method": "awq", "bits": 4, "backend": "llm-awq"}, "backend='llm-awq'"),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up": {"bits": 8}}},
            "dynamic.*bits=8",
        ),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        (int_weights(8), "compressed-tensors with int8"),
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
FIELDS_OF_ACTIVATIONS_AND_CACHE = {"activation_scheme", "activation_scale_ub", "kv_cache_scheme"}
"""Only weights are quantized."""


@pytest.mark.parametrize(
    "name", ["GPTQ", "Awq", "FineGrainedFP8", "FbgemmFp8", "CompressedTensors"]
)
def test_each_field_of_transformers_quantization_configs_is_known(name):
    fields = inspect.signature(getattr(transformers, f"{name}Config").__init__).parameters
    known = CHECKED_FIELDS | FIELDS_THAT_THE_TENSORS_SHOW | FIELDS_OF_CALIBRATION_OR_KERNELS
    assert fields.keys() - known - FIELDS_OF_ACTIVATIONS_AND_CACHE <= {"self", "kwargs"}


def test_quantized_tensors_without_their_config_are_never_taken_for_plain_ones(tmp_path):
    folder = shutil.copytree(QUANTIZED_CHECKPOINTS / "fp8-block", tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": None}))
    for asked in (None, "fp8"):
        with pytest.raises(ValueError, match=r"is quantized|unexpected weight"):
            small_llm(folder, quantization=asked, **SMALL)
