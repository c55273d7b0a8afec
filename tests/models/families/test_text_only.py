"""Multimodal checkpoints, which run as text models."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import VARIANTS, VOCAB_SIZE, edit_config, randomized
from tests.engines import greedy, prompts_of, run, small_llm

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "num_attention_heads": 4}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PIXTRAL = {"vision_config": TOWER | {"head_dim": 8}, "image_token_index": 0}
GEMMA4_TOWERS = {
    "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8},
    "audio_config": TOWER | {"output_proj_dims": 16},
}
UNIFIED = {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}, "audio_config": {}}
OUTER = {
    "gemma3": ("gemma3", {"vision_config": TOWER}),
    "mistral": ("mistral3", PIXTRAL | {"tie_word_embeddings": False}),
    "ministral3": ("mistral3", PIXTRAL),
    "gemma4-edge": ("gemma4", GEMMA4_TOWERS),
    "gemma4-moe": ("gemma4", GEMMA4_TOWERS),
    "gemma4-unified": ("gemma4_unified", UNIFIED),
}
"""By the decoder's variant."""


def save_multimodal(name, folder, is_old_layout=False):
    text_type, fields = VARIANTS[name]
    model_type, outer = OUTER[name]
    text = TEXT | {"model_type": text_type, "num_hidden_layers": 3} | fields
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(outer | {"text_config": text})
    )
    auto_class = transformers.AutoModelForImageTextToText
    model = randomized(auto_class.from_config(config, attn_implementation="eager")).eval()
    model.save_pretrained(folder, save_original_format=is_old_layout)
    names = load_file(folder / "model.safetensors")
    prefix = "language_model.model." if is_old_layout else "model.language_model."
    assert any(name.startswith(prefix) for name in names)
    assert any("vision" in name for name in names)
    return model


def assert_runs_as(model, folder, **arguments):
    (prompt,) = prompts_of(90)
    with small_llm(folder, skip_tokenizer_init=True, **arguments) as llm:
        (output,) = run(llm, prompt, greedy(1, prompt_logprobs=0))
        with pytest.raises(ValueError, match="has 'image', and this model takes only text"):
            run(llm, prompt | {"multi_modal_data": {"image": "cat.png"}}, greedy())
    tokens = torch.tensor(prompt["prompt_token_ids"])
    with torch.no_grad():
        logprobs = model(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
    ours = torch.tensor(output.prompt_logprobs.logprobs)
    torch.testing.assert_close(ours, logprobs.gather(1, tokens[1:, None]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", OUTER)
def test_the_decoder_matches_the_whole_model(tmp_path, name):
    model = save_multimodal(name, tmp_path)
    assert_runs_as(model, tmp_path)
    assert_runs_as(model, tmp_path, language_model_only=True)


@pytest.mark.parametrize("name", ["gemma3", "mistral", "ministral3"])
def test_the_older_prefixes(tmp_path, name):
    assert_runs_as(save_multimodal(name, tmp_path, is_old_layout=True), tmp_path)


def test_mistral_small_has_a_head_of_its_own_and_does_not_say_so(tmp_path):
    model = save_multimodal("mistral", tmp_path, is_old_layout=True)
    assert_runs_as(model, edit_config(tmp_path, without=["tie_word_embeddings"]))


def test_ministral_in_fp8_with_static_scales(tmp_path):
    """As Mistral publishes it: every scale is a scalar, and the vision tower is not quantized."""
    model = save_multimodal("ministral3", tmp_path, is_old_layout=True)
    weights = load_file(tmp_path / "model.safetensors")
    for path, layer in model.model.language_model.named_modules(prefix="language_model.model"):
        if path.endswith("_proj"):
            scale = layer.weight.data.abs().max() / 448
            weights[f"{path}.weight"] = (layer.weight.data / scale).to(torch.float8_e4m3fn)
            weights[f"{path}.weight_scale_inv"] = scale
            weights[f"{path}.activation_scale"] = torch.tensor(0.05)
            layer.weight.data = weights[f"{path}.weight"].float() * scale
    save_file(weights, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(tmp_path, quantization_config=scheme)
    assert_runs_as(model, tmp_path, quantize_activations=False)


def test_gemma4_as_google_publishes_it(tmp_path):
    """With `global_head_dim`, and with weights that layers that share a KV cache never use."""
    model = save_multimodal("gemma4-edge", tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    text.pop("per_layer_config", None)
    edit_config(tmp_path, text_config=text | {"global_head_dim": 32})
    weights = load_file(tmp_path / "model.safetensors")
    for module in ("k_proj", "v_proj", "k_norm"):
        name = f"model.language_model.layers.{{}}.self_attn.{module}.weight"
        weights[name.format(3)] = -weights[name.format(1)]
    save_file(weights, tmp_path / "model.safetensors")
    assert_runs_as(model, tmp_path)


@pytest.mark.parametrize("name", ["ministral3", "gemma4-moe"])
def test_overrides_reach_the_text_config(tmp_path, name):
    model = save_multimodal(name, tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, text_config=text | {"rms_norm_eps": 0.5})
    assert_runs_as(model, tmp_path, hf_overrides={"rms_norm_eps": text["rms_norm_eps"]})


@pytest.mark.parametrize(
    ("text_config", "message"),
    [
        (None, "config.json has no 'text_config'"),
        ({"model_type": "mistral4"}, "model_type in text_config .*ministral3"),
        (
            {"model_type": "ministral3", "rope_parameters": {"rope_theta": 1e6}},
            "llama_4_scaling_beta in rope_parameters",
        ),
    ],
)
def test_a_mistral3_with_another_decoder_is_refused(tmp_path, text_config, message):
    config = {"model_type": "mistral3", "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        small_llm(tmp_path, load_format="dummy", skip_tokenizer_init=True)
