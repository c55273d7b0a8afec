"""GLM's FP8 checkpoints, whose MTP layer is quantized too."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_config, logprob_errors
from tests.engines import engine_of, prompts_of, run, sampled
from tests.models.loading.test_published_configs import PUBLISHED
from tests.runtime.speculation.drafters import acceptance, save_with_prediction_layer, speculating

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One in FP8 with a scale for each channel, and one with the same values in float32."""
    plain = save_with_prediction_layer(tmp_path_factory.mktemp("plain"), "glm4-moe")
    quantized = shutil.copytree(plain, tmp_path_factory.mktemp("fp8") / "model")
    weights = load_file(plain / "model.safetensors")
    packed = dict(weights)
    for name, weight in weights.items():
        if name.endswith("_proj.weight") and "eh_proj" not in name:
            scale = weight.abs().amax(1, keepdim=True) / 448
            packed[name] = (weight / scale).to(torch.float8_e4m3fn)
            packed[f"{name}_scale"] = scale
            weights[name] = packed[name].float() * scale
    save_file(weights, plain / "model.safetensors")
    save_file(packed, quantized / "model.safetensors")
    scheme = PUBLISHED["zai-org/GLM-4.7-FP8 (in part)"]["quantization_config"]
    return plain, edit_config(quantized, quantization_config=scheme)


@pytest.mark.parametrize(("quantize_activations", "tolerance"), [(False, 5e-3), (None, 0.25)])
def test_fp8_matches_its_dequantized_weights(folders, quantize_activations, tolerance):
    plain, quantized = folders
    options = {"quantize_activations": quantize_activations, "dtype": "float16"}
    with speculating(quantized, {"method": "mtp"}, **options) as llm:
        params = sampled(20, seed=0, temperature=30, logprobs=1, prompt_logprobs=1)
        (output,) = run(llm, prompts_of(70), params)
        assert acceptance(llm)[1][0] > 0
        head = engine_of(llm).task.context.wiring.draft.model
        assert head.layers[0].mlp.experts.down_proj.quantized is not None
        assert head.eh_proj.quantized is None
    assert logprob_errors(plain, output).median() < tolerance
