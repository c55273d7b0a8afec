"""What is particular to the recurrent families. `test_families.py` has them beside the others."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import (
    EOS,
    RECURRENT,
    VOCAB_SIZE,
    edit_config,
    logprob_errors,
    randomized,
    reference_logits,
    save_checkpoint,
    tokenizer,
)
from tests.engines import DEVICE, greedy, prompts_of, run, small_llm
from tests.marks import slow

WITH_LOGPROBS = greedy(20, logprobs=3, prompt_logprobs=2)


def max_error(folder, reference=None, **arguments):
    with small_llm(folder, **arguments) as llm:
        outputs = run(llm, prompts_of(1, 150, 33), WITH_LOGPROBS)
    return max(logprob_errors(reference or folder, output).max() for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
def test_compiled_models_match_transformers(checkpoint, name):
    assert max_error(checkpoint(name), compilation_config=None) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "mamba"])
@pytest.mark.parametrize(
    "compilation",
    [1, 2, {"splitting_ops": ["stepgraph::attention"]}, {"compile_sizes": [3]}],
    ids=str,
)
def test_state_is_updated_in_place_however_the_model_is_compiled(checkpoint, name, compilation):
    assert max_error(checkpoint(name), compilation_config=compilation) < 1e-3


@pytest.mark.parametrize("name", [slow("qwen3.5"), slow("nemotron-h"), slow("mamba"), slow("lfm2")])
def test_an_engine_on_the_triton_kernels(checkpoint, name):
    with small_llm(checkpoint(name), platform="triton") as llm:
        outputs = run(llm, prompts_of(70, 3), greedy(3, logprobs=1))
    assert max(logprob_errors(checkpoint(name), output).max() for output in outputs) < 1e-3


def save_published_layout(name, folder):
    """With a vision tower, stacked experts and an MTP head, as Qwen publishes them."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    family, fields = RECURRENT[name]
    text = copy.deepcopy(fields) | {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        family.removesuffix("_text"),
        text_config=text,
        vision_config=vision | {"out_hidden_size": 64},
        tie_word_embeddings=fields.get("tie_word_embeddings", False),
    )
    model = randomized(AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(folder, save_original_format=False)
    weights = load_file(folder / "model.safetensors")
    assert any(key.startswith("model.language_model.") for key in weights)
    assert any(key.endswith(".experts.gate_up_proj") for key in weights) == ("moe" in name)
    save_file(weights | {"mtp.fc.weight": torch.zeros(64, 128)}, folder / "model.safetensors")
    return model


@pytest.mark.parametrize(
    ("name", "language_model_only"), [("qwen3.5", True), ("qwen3.5-moe", False)]
)
def test_the_published_layout_runs_as_a_text_model(tmp_path, name, language_model_only):
    model = save_published_layout(name, tmp_path)
    options = {"language_model_only": language_model_only, "skip_tokenizer_init": True}
    (prompt,) = prompts_of(90)
    with small_llm(tmp_path, **options) as llm:
        (output,) = run(llm, prompt, greedy(1, prompt_logprobs=0, detokenize=False))
        with pytest.raises(ValueError, match="takes only text"):
            run(llm, prompt | {"multi_modal_data": {"image": "cat.png"}}, greedy(detokenize=False))
    tokens = torch.tensor([prompt["prompt_token_ids"]])
    with torch.no_grad():
        wanted = (
            model(input_ids=tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        )
    got = torch.tensor(output.prompt_logprobs.logprobs)
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    save_published_layout("qwen3.5", folder)
    return folder


def with_text_config(source, folder, without=(), **fields):
    shutil.copytree(source, folder)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    return edit_config(folder, without, text_config=text | fields)


@pytest.mark.parametrize("is_nested", [True, slow(False)])
def test_overrides_reach_the_text_config(published, tmp_path, is_nested):
    """Qwen's model cards turn YaRN on so."""
    rope = json.loads((published / "config.json").read_text())["text_config"]["rope_parameters"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    fields = {"rope_parameters": rope | yarn, "rms_norm_eps": 0.1}
    meant = with_text_config(published, tmp_path / "meant", **fields)
    overrides = {"text_config": fields} if is_nested else fields
    assert max_error(published, meant, hf_overrides=overrides, skip_tokenizer_init=True) < 1e-3


def test_a_reload_compares_the_text_configs(published, tmp_path):
    other = with_text_config(published, tmp_path / "other", rms_norm_eps=0.1)
    llm = small_llm(published, skip_tokenizer_init=True)
    with llm, pytest.raises(ValueError, match="rms_norm_eps"):
        llm.reload_weights(other)


def test_chat_without_a_generation_config_or_an_image_processor(published, tmp_path):
    """As in Qwen3.5-0.8B, only the tokenizer names the token that ends a turn."""
    end_of_text = 7
    without = ["tie_word_embeddings"]
    folder = with_text_config(published, tmp_path / "model", without, eos_token_id=end_of_text)
    (folder / "generation_config.json").unlink()
    tokenizer().save_pretrained(folder)
    processor = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Missing"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    messages = [{"role": "user", "content": "The tide"}]
    with small_llm(folder) as llm:
        for eos in (end_of_text, EOS):
            params = greedy(ignore_eos=False, allowed_token_ids=[eos])
            (output,) = llm.chat(messages, params, use_tqdm=False)
            assert output.outputs[0].finish_reason == "stop"
    assert tokenizer().decode(output.prompt_token_ids) == "<s>[user] The tide\n[assistant]"


def test_nemotron_h_runs_without_its_own_code(checkpoint, tmp_path):
    """With the first release's fields, and a tokenizer."""
    fields = {
        "auto_map": {
            "AutoConfig": "configuration_nemotron_h.NemotronHConfig",
            "AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM",
        },
        "hybrid_override_pattern": RECURRENT["nemotron-h"][1]["hybrid_override_pattern"],
        "attention_head_dim": 16,
        "rms_norm_eps": 0.5,
    }
    source = checkpoint("nemotron-h")
    folder = shutil.copytree(source, tmp_path / "model")
    edit_config(folder, ["layers_block_type", "head_dim"], **fields)
    with small_llm(folder) as llm:
        (output,) = run(llm, "The tide went out", WITH_LOGPROBS)
    assert logprob_errors(source, output).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("qwen3.5", {"layer_types": ["linear_attention"]}, "layer_types must have"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "4 heads cannot form 3 groups"),
        ("qwen3.5", {"linear_key_head_dim": 512}, "keys or state"),
        ("lfm2", {"conv_L_cache": 99}, "kernel size"),
        ("mamba2", {"time_step_limit": [1.0]}, "a lower and an upper limit"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "layer_types"),
        ("nemotron-h", {"moe_latent_size": 32}, "moe_latent_size=32 .* not supported"),
    ],
)
def test_a_config_that_cannot_run_is_refused(checkpoint, tmp_path, name, fields, message):
    folder = edit_config(shutil.copytree(checkpoint(name), tmp_path / "edited"), **fields)
    with pytest.raises(ValueError, match=message):
        small_llm(folder)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3.5", "mamba2", "granite-h-dense", "mamba", "lfm2"])
def test_bfloat16_does_not_drift_over_8000_tokens(tmp_path, name):
    """Half of the tokens are prefilled and half decoded, and the last 500 are compared."""
    family, fields = RECURRENT[name]
    folder = save_checkpoint((family, fields | {"max_position_embeddings": 8192}), tmp_path)
    sizes = {"max_model_len": 8192, "max_num_batched_tokens": 2048, "compilation_config": None}
    with small_llm(folder, dtype="bfloat16", **sizes) as llm:
        params = greedy(4001, temperature=1.0, seed=0, logprobs=0)
        (output,) = run(llm, prompts_of(4000), params)
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        (scored,) = run(llm, {"prompt_token_ids": tokens}, greedy(1, prompt_logprobs=0))

    def last_logprobs(dtype):
        logits = reference_logits(folder, tokens[:-1], DEVICE, dtype)[-500:]
        return logits.log_softmax(-1).gather(1, torch.tensor(tokens[-500:])[:, None])

    exact = last_logprobs(torch.float32)
    theirs = (last_logprobs(torch.bfloat16) - exact).abs().mean()
    decoded, prefilled = (
        (torch.tensor(logprobs.logprobs[-500:]) - exact).abs().mean()
        for logprobs in (output.outputs[0].logprobs, scored.prompt_logprobs)
    )
    print(f"{name}: decoded {decoded:.4f}, prefilled {prefilled:.4f}, transformers {theirs:.4f}")
    assert max(decoded, prefilled) <= 2 * theirs
