"""Keys and values that saturate an FP8 cache come out right with scales."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph import compilation_counter
from stepgraph.models.layers.attention import CachedLayer, CrossAttention
from stepgraph.runtime.assembly import phases
from tests.checkpoints import logprob_errors
from tests.engines import DEVICE, engine_of, greedy, prompts_of, run, small_llm
from tests.marks import slow
from tests.runtime.multimodal.checkpoints import START, audio_logprob_error, save_whisper, sound

# Each weight's factor. Keys and values grow, and the model's result stays the same.
GROWTH = {
    "qwen3": {"k_norm": 2**11, "q_norm": 2**-11, "v_proj": 2**13, "o_proj": 2**-13},
    "deepseek-v2-lite": {"kv_a_layernorm": 2**10, "kv_b_proj": 2**-10},
    "whisper": {
        "encoder_attn.k_proj": 2**11,
        "encoder_attn.q_proj": 2**-11,
        "encoder_attn.v_proj": 2**13,
        "encoder_attn.out_proj.weight": 2**-13,
    },
}
WITH_LOGPROBS = greedy(6, logprobs=3)


@pytest.fixture(autouse=True)
def scales_of_one(monkeypatch):
    """Every engine's layers get their buffers before the model is traced."""
    compile_base_model = phases.compile_base_model

    def with_scales(context, resources):
        for layer in layers_of(context.model):
            layer.kv_scales = torch.ones(2, device=DEVICE)
        compile_base_model(context, resources)

    monkeypatch.setattr(phases, "compile_base_model", with_scales)


def layers_of(model, kind=CachedLayer):
    return [layer for layer in model.modules() if isinstance(layer, kind)]


def update_scales(llm, kind=CachedLayer):
    """In place, and different for each layer."""
    for index, layer in enumerate(layers_of(engine_of(llm).model, kind)):
        layer.kv_scales.copy_(torch.tensor([30.0, 130.0]) * (1 + index / 3))
    llm.reset_prefix_cache()


def with_large_keys_and_values(name, source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(source / "model.safetensors")
    for part, factor in GROWTH[name].items():
        weights |= {path: x * factor for path, x in weights.items() if part in path}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {}),
        slow("qwen3", {"compilation_config": 3}),
        slow("qwen3", {"platform": "triton"}),
        ("deepseek-v2-lite", {}),
        slow("deepseek-v2-lite", {"compilation_config": 3}),
    ],
    ids=str,
)
def test_large_keys_and_values(checkpoint, tmp_path, name, options):
    folder = with_large_keys_and_values(name, checkpoint(name), tmp_path)
    with small_llm(folder, kv_cache_dtype="fp8", **options) as llm:
        saturated = run(llm, prompts_of(70, 9), WITH_LOGPROBS)
        update_scales(llm)
        with compilation_counter.expect(num_graphs_seen=0):
            scaled = run(llm, prompts_of(70, 9), WITH_LOGPROBS)

    def error(outputs):
        return torch.cat([logprob_errors(checkpoint(name), x) for x in outputs]).median()

    assert error(scaled) < 0.15 < error(saturated) / 3


@pytest.mark.slow
def test_large_keys_and_values_in_cross_attention(tmp_path):
    (tmp_path / "plain").mkdir()
    source = save_whisper(tmp_path / "plain")
    folder = with_large_keys_and_values("whisper", source, tmp_path / "large")
    clip = sound(2)
    prompt = {"prompt_token_ids": [START, 9], "multi_modal_data": {"audio": clip}}
    with small_llm(folder, kv_cache_dtype="fp8", max_model_len=96) as llm:
        (saturated,) = run(llm, prompt, WITH_LOGPROBS)
        update_scales(llm, CrossAttention)
        (scaled,) = run(llm, prompt, WITH_LOGPROBS)
    errors = [audio_logprob_error(source, clip, output) for output in (scaled, saturated)]
    assert errors[0] < errors[1] / 4
