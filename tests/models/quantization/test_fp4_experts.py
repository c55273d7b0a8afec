"""DeepSeek-V4's published layout, on a DeepSeek-V3: FP4 experts, FP8 blocks and E8M0 scales."""

import re
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph.models import ModelConfig
from stepgraph.models.layers.linear import LinearBase
from stepgraph.models.quantization.schemes import find_scheme
from tests.checkpoints import edit_config, logprob_errors, save_checkpoint
from tests.engines import engine_of, greedy, prompts_of, run, small_llm
from tests.runtime.distributed.ranks import TENSORS, launch

QUANTIZATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
}
FIELDS = {
    "intermediate_size": 64,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 32,
    "v_head_dim": 16,
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A quantized checkpoint, and one of what transformers dequantizes it to."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    root = tmp_path_factory.mktemp("fp4")
    plain = save_checkpoint(("deepseek_v3", FIELDS), root / "plain")
    quantized = shutil.copytree(plain, root / "quantized")
    tensors = load_file(plain / "model.safetensors")
    stored = dict(tensors)
    dequantizer = Fp8Dequantize(types.SimpleNamespace())
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(r"_proj\w*\.weight", name)]:
        num_rows, num_inputs = tensors[name].shape
        if ".experts." in name:
            values = torch.randint(-128, 128, (num_rows, num_inputs // 2), generator=generator)
            values, scales_shape = values.char(), (num_rows, num_inputs // 32)
        else:
            values = (tensors[name] * 20).to(torch.float8_e4m3fn)
            scales_shape = (-(-num_rows // 32), num_inputs // 32)
        scales = torch.randint(121, 124, scales_shape, generator=generator).byte()
        scales = scales.view(torch.float8_e8m0fnu)
        stored |= {name: values, name.replace(".weight", ".scale"): scales}
        tensors[name] = dequantizer._dequantize_one(values, scales, torch.float32)
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    edit_config(quantized, quantization_config=QUANTIZATION, expert_dtype="fp4")
    return plain, quantized


def formats_of(llm):
    """Of the last layer."""
    modules = engine_of(llm).model.layers[-1].mlp.named_modules()
    layers = {name: x.quantized for name, x in modules if isinstance(x, LinearBase)}
    return {name: held and held.as_weight().format for name, held in layers.items()}


@pytest.mark.slow
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_it_matches_its_dequantized_weights(checkpoints, load_format):
    plain, quantized = checkpoints
    with small_llm(quantized, quantize_activations=False, load_format=load_format) as llm:
        assert formats_of(llm) == {
            "gate": None,
            "experts.gate_up_proj": "mxfp4",
            "experts.down_proj": "mxfp4",
            "shared_experts.gate_up_proj": "fp8",
            "shared_experts.down_proj": "fp8",
        }
        if load_format == "dummy":
            llm.load_weights(load_file(quantized / "model.safetensors"))
        (output,) = run(llm, prompts_of(30), greedy(5, logprobs=2, prompt_logprobs=2))
    assert logprob_errors(plain, output).max() < 1e-3


@pytest.mark.slow
def test_fp8_layers_quantize_their_inputs_beside_the_experts(checkpoints):
    plain, quantized = checkpoints
    with small_llm(quantized, quantize_activations=True) as llm:
        (output,) = run(llm, prompts_of(30), greedy(1, prompt_logprobs=2))
    assert 1e-3 < logprob_errors(plain, output).median() < 0.1


@pytest.mark.slow
def test_tensor_shards_agree_with_one_engine(checkpoints):
    options = TENSORS | {"quantize_activations": False}
    launch(
        2, (checkpoints[1], options), (checkpoints[1], options | {"enable_expert_parallel": True})
    )


@pytest.mark.parametrize(
    ("fields", "formats"),
    [
        ({"model_type": "deepseek_v4"}, ["fp8", "mxfp4"]),
        ({"model_type": "deepseek_v4", "expert_dtype": "fp8"}, ["fp8"]),
        ({"quantization_config": QUANTIZATION | {"expert_dtype": "fp4"}}, ["fp8", "mxfp4"]),
        ({"model_type": "deepseek_v3"}, ["fp8"]),
    ],
)
def test_the_config_names_the_experts_format(fields, formats):
    scheme = find_scheme(ModelConfig({"quantization_config": QUANTIZATION} | fields), None)
    assert [method.weight_format for method in scheme.methods] == formats


def test_another_expert_dtype_is_refused():
    config = ModelConfig({"quantization_config": QUANTIZATION, "expert_dtype": "nvfp4"})
    with pytest.raises(ValueError, match="expert_dtype='nvfp4' is not supported"):
        find_scheme(config, None)
