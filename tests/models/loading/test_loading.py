import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from stepgraph import LLM, LoRARequest
from tests.checkpoints import edit_config, logprob_errors, save_checkpoint
from tests.engines import greedy, prompts_of, run, small_llm, tokens_of

NORM = "model.layers.1.input_layernorm.weight"


def answer(folder, **arguments):
    with small_llm(folder, **arguments) as llm:
        return tokens_of(run(llm, prompts_of(9), greedy()))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_shards_load_like_one_file(tiny, tmp_path):
    sharded = save_checkpoint("qwen3", tmp_path, max_shard_size="100KB")
    shards = sorted(sharded.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert answer(sharded) == answer(tiny)
    shards[1].unlink()
    with pytest.raises(ValueError, match=f"lacks its shard {shards[1].name}"):
        small_llm(sharded)


def test_of_two_shards_with_one_tensor_the_indexed_one_counts(tiny, tmp_path):
    sharded = save_checkpoint("qwen3", tmp_path, max_shard_size="100KB")
    indexed = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"][NORM]
    for shard in sharded.glob("model-*.safetensors"):
        if shard.name != indexed:
            weights = {name: x.clone() for name, x in load_file(shard).items()}
            save_file(weights | {NORM: torch.zeros(64)}, shard)
    with small_llm(sharded) as llm:
        (output,) = run(llm, prompts_of(9), greedy(2, logprobs=1))
    assert logprob_errors(tiny, output).max() < 1e-3


def test_a_tensor_that_is_not_in_its_indexed_shard_is_found(tmp_path):
    sharded = save_checkpoint("qwen3", tmp_path, max_shard_size="100KB")
    path = sharded / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    shards = index["weight_map"]
    shards[NORM] = next(shard for shard in shards.values() if shard != shards[NORM])
    path.write_text(json.dumps(index))
    with small_llm(sharded) as llm:
        (output,) = run(llm, prompts_of(9), greedy(2, logprobs=1))
    assert logprob_errors(sharded, output).max() < 1e-3


def test_the_file_of_weights_that_the_config_names(copy, tmp_path):
    other = save_checkpoint("qwen3", tmp_path / "other", seed=1)
    shutil.copy(other / "model.safetensors", copy / "tuned.safetensors")
    with small_llm(edit_config(copy, transformers_weights="tuned.safetensors")) as llm:
        (output,) = run(llm, prompts_of(9), greedy(2, logprobs=1))
    assert logprob_errors(copy, output).max() < 1e-3


def test_an_adapter_beside_the_weights_is_not_ignored(copy):
    peft = pytest.importorskip("peft")
    base = AutoModelForCausalLM.from_pretrained(copy)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(copy)
    with pytest.raises(ValueError, match=r"holds a PEFT adapter.*enable_lora=True"):
        small_llm(copy)
    with small_llm(copy, enable_lora=True) as llm:
        adapter = LoRARequest("own", 1, str(copy))
        (output,) = run(llm, prompts_of(9), greedy(2, logprobs=1), lora_request=adapter)
    assert logprob_errors(copy, output).max() < 1e-3


def test_a_broken_link_is_not_an_absent_file(copy):
    (copy / "generation_config.json").unlink()
    (copy / "generation_config.json").symlink_to(copy / "deleted")
    with pytest.raises(ValueError, match=r"generation_config\.json is a broken link"):
        small_llm(copy, skip_tokenizer_init=True)


@pytest.mark.parametrize("zipped", [True, False])
def test_opt_as_published_in_a_pickle(checkpoint, tmp_path, zipped):
    folder = shutil.copytree(checkpoint("opt"), tmp_path / "opt")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.decoder.embed_tokens.weight"]
    weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert answer(folder) == answer(checkpoint("opt"))


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3-moe"])
def test_experts_saved_in_one_tensor(checkpoint, tmp_path, name):
    stacked = save_checkpoint(name, tmp_path, save_original_format=False)
    assert any(
        key.endswith("experts.down_proj") for key in load_file(stacked / "model.safetensors")
    )
    assert answer(stacked) == answer(checkpoint(name))


def test_deepseek_v3_as_published(checkpoint, tmp_path):
    """With the old RoPE fields, its own code named, and a layer that predicts further tokens."""
    folder = shutil.copytree(checkpoint("deepseek-v3"), tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    rope = fields.pop("rope_parameters")
    fields |= {
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type")} | rope,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    for name in ("head_dim", "qk_head_dim", "rope_interleave"):
        del fields[name]
    (folder / "config.json").write_text(json.dumps(fields))
    weights = load_file(folder / "model.safetensors") | {
        "model.layers.3.enorm.weight": torch.ones(64)
    }
    save_file({name: x.clone() for name, x in weights.items()}, folder / "model.safetensors")
    assert answer(folder) == answer(checkpoint("deepseek-v3"))


def test_the_language_model_of_a_vision_language_gemma(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gemma3"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    del text["rope_parameters"], text["layer_types"], text["architectures"]
    text |= {"rope_theta": 1e5, "rope_local_base_freq": 100.0, "sliding_window_pattern": 3}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    fields = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(fields))
    weights = {
        f"language_model.{k}": x.clone() for k, x in load_file(folder / "model.safetensors").items()
    }
    save_file(weights | {"vision_tower.patch.weight": torch.ones(2)}, folder / "model.safetensors")
    assert answer(folder, skip_tokenizer_init=True) == answer(checkpoint("gemma3"))


def test_a_pickle_that_holds_code_is_not_run(copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({NORM: Payload()}, copy / "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        small_llm(copy, load_format="pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, "lacks the weight layers.1.input_layernorm.weight"),
        ({"model.extra.weight": torch.ones(2)}, "unexpected weight model.extra.weight"),
        ({NORM.removeprefix("model."): torch.ones(64)}, "layernorm.weight twice"),
        ({NORM: torch.ones(63)}, rf"{NORM} has shape \[63\], not \[64\]"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, f"{NORM} is quantized"),
    ],
)
def test_a_wrong_weight_is_named(copy, change, message):
    weights = load_file(copy / "model.safetensors") | change
    weights = {name: x.clone() for name, x in weights.items() if x is not None}
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        small_llm(copy)


def test_a_cut_off_checkpoint(copy):
    path = copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut off.*download"):
        small_llm(copy)


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    with pytest.raises(ValueError, match="skip_tokenizer_init=True"):
        small_llm(tmp_path, load_format="dummy")
    with pytest.raises(ValueError, match='load_format="dummy"'):
        small_llm(tmp_path, skip_tokenizer_init=True)
    with small_llm(tmp_path, load_format="dummy", skip_tokenizer_init=True) as llm:
        (output,) = run(llm, prompts_of(4), greedy(3))
        assert (len(output.outputs[0].token_ids), output.outputs[0].text) == (3, "")
        with pytest.raises(ValueError, match="need a tokenizer"):
            llm.generate("text")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tiny, copy, encoding):
    path = copy / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert answer(copy, skip_tokenizer_init=True) == answer(tiny)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["NoSuchModel"]}, "'NoSuchModel' is not supported.*Llama"),
        ({"hidden_size": None}, "no 'hidden_size'"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        (
            {
                "rope_parameters": {"rope_theta": 1e6},
                "rope_scaling": {"type": "linear", "factor": 2},
            },
            "both rope_scaling and rope_parameters",
        ),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"transformers_weights": "../other.safetensors"}, "must be a file of the checkpoint"),
        ({"intermediate_size": 2**31}, "weights take .* GiB.*smaller model"),
    ],
)
def test_a_model_that_cannot_run_says_why(copy, fields, message):
    edit_config(copy, **fields)
    with pytest.raises(ValueError, match=message):
        small_llm(copy)


def test_a_wrong_name(tmp_path):
    with pytest.raises(ValueError, match=r"not a folder here.*Check the name"):
        LLM(tmp_path / "no" / "such" / "model")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        LLM(tmp_path)
