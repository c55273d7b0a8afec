"""`hf_overrides`, against transformers on a config.json that was edited to mean the same."""

import json
import shutil
from typing import ClassVar

import pytest
import transformers

import stepgraph
from stepgraph.config import EngineConfig
from stepgraph.models import registry
from stepgraph.models.families.llama import Llama
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.runtime.weights.loading import read_model_config
from tests.checkpoints import VARIANTS, edit_config, logprob_errors
from tests.engines import greedy, prompts_of, run, small_llm

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
THETA = {"rope_type": "default", "rope_theta": 1e6}
NEW_LAYOUT = {"rope_parameters": THETA}
OLD_LAYOUT = {"rope_parameters": None, "rope_theta": 1e6}
OLD_SCALED = OLD_LAYOUT | {"rope_scaling": {"type": "linear", "factor": 2.0}}
WITH_YARN = {"rope_parameters": THETA | YARN}
GEMMA = VARIANTS["gemma3"][1]["rope_parameters"]


def gemma_ropes(kind, **changes):
    return {"rope_parameters": GEMMA | {kind: GEMMA[kind] | changes}}


def output_of(folder, overrides, **arguments):
    with small_llm(folder, hf_overrides=overrides, skip_tokenizer_init=True, **arguments) as llm:
        return run(llm, prompts_of(40), greedy(2, logprobs=1, prompt_logprobs=1))[0]


@pytest.mark.parametrize(
    ("name", "stated", "overrides", "meant"),
    [
        ("qwen3", NEW_LAYOUT, {"rope_parameters": YARN}, WITH_YARN),
        ("qwen3", NEW_LAYOUT, {"rope_scaling": YARN}, WITH_YARN),
        ("qwen3", OLD_SCALED, {"rope_parameters": YARN}, WITH_YARN),
        ("qwen3", WITH_YARN, {"rope_scaling": None}, NEW_LAYOUT),
        ("qwen3", {}, {"rope_theta": 1e6}, NEW_LAYOUT),
        (
            "qwen3",
            WITH_YARN,
            {"rope_parameters": {"factor": 2.0}},
            {"rope_parameters": THETA | YARN | {"factor": 2.0}},
        ),
        ("olmo2", NEW_LAYOUT, {"rope_parameters": YARN}, WITH_YARN),
        ("olmo2", {}, {"rms_norm_eps": 0.1, "use_cache": False}, {"rms_norm_eps": 0.1}),
        ("gemma3", {}, {"rope_theta": 5.0}, gemma_ropes("full_attention", rope_theta=5.0)),
        (
            "gemma3",
            {},
            {"rope_local_base_freq": 5.0},
            gemma_ropes("sliding_attention", rope_theta=5.0),
        ),
        (
            "gemma3",
            {},
            {"rope_parameters": {"full_attention": YARN}},
            gemma_ropes("full_attention", **YARN),
        ),
        ("gpt2", {}, {"num_attention_heads": 2}, {"n_head": 2}),
        (
            "qwen3-moe",
            {"unsloth_version": "1"},
            {"unsloth_version": None, "num_experts_per_tok": 1},
            {"num_experts_per_tok": 1},
        ),
    ],
)
def test_an_override_takes_effect(checkpoint, tmp_path, name, stated, overrides, meant):
    folder = edit_config(shutil.copytree(checkpoint(name), tmp_path / "model"), **stated)
    output = output_of(folder, overrides)
    assert logprob_errors(folder, output).max() > 1e-3
    edit_config(folder, without=["rope_scaling"], **meant)
    assert logprob_errors(folder, output).max() < 1e-3


def test_a_decoders_field_goes_into_text_config(checkpoint, tmp_path):
    nested = shutil.copytree(checkpoint("gemma3"), tmp_path / "nested")
    text = json.loads((nested / "config.json").read_text())
    (nested / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    output = output_of(nested, {"sliding_window": 7, "text_config": {"rms_norm_eps": 0.1}})
    meant = shutil.copytree(checkpoint("gemma3"), tmp_path / "meant")
    edit_config(meant, sliding_window=7, rms_norm_eps=0.1)
    assert logprob_errors(meant, output).max() < 1e-3
    with pytest.raises(ValueError, match="'rope_thetha'"):
        output_of(nested, {"text_config": {"rope_thetha": 1}})


def overridden_fields(folder, **overrides):
    config = EngineConfig(model=str(folder), hf_overrides=overrides)
    return read_model_config(Checkpoint(str(folder)), config).fields


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("modernbert", "global_rope_theta"),
        ("modernbert", "local_rope_theta"),
        ("deepseek_v4", "rope_theta"),
        ("deepseek_v4", "compress_rope_theta"),
    ],
)
def test_a_theta_reaches_its_set_of_rope_parameters(tmp_path, model_type, name):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    meant = transformers.AutoConfig.for_model(model_type, **{name: 5.0})
    assert overridden_fields(tmp_path, **{name: 5.0})["rope_parameters"] == meant.rope_parameters


@pytest.mark.parametrize(
    "overrides", [{"num_local_experts": 7}, {"text_config": {"num_local_experts": 7}}]
)
def test_an_alias_goes_into_text_config(tmp_path, overrides):
    transformers.Qwen3VLMoeConfig().save_pretrained(tmp_path)
    config = transformers.Qwen3VLMoeConfig(**overridden_fields(tmp_path, **overrides))
    assert config.text_config.num_experts == 7


def test_overrides_of_a_vision_language_model(tmp_path):
    text = {"model_type": "mistral", "rope_parameters": THETA}
    transformers.LlavaConfig(text_config=text).save_pretrained(tmp_path)

    def read(**overrides):
        return transformers.LlavaConfig(**overridden_fields(tmp_path, **overrides))

    config = read(
        rope_scaling=YARN,
        vision_feature_layer=-1,
        text_config={"sliding_window": 9},
        vision_config={"hidden_act": "gelu"},
    )
    assert config.text_config.rope_parameters == THETA | YARN
    assert config.text_config.sliding_window == 9
    assert config.vision_feature_layer == -1
    assert config.vision_config.hidden_act == "gelu"
    assert config.vision_config.patch_size == 14
    with pytest.raises(ValueError, match="'patch' in vision_config"):
        read(vision_config={"patch": 7})


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen3", {"rope_thetha": 1}, "'rope_thetha'.*nearest known one is 'rope_theta'"),
        ("olmo2", {"rope_thetha": 1}, "'rope_thetha'"),
        ("qwen3", {"rope_parameters": YARN | {"factr": 2}}, "'factr' in rope_parameters"),
        ("qwen3", {"rope_scaling": {"factor": 2.0}}, "'factor' in rope_scaling.*'default'"),
        ("qwen3", {"rope_scaling": "yarn"}, "rope_scaling in hf_overrides must be a dict"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "each type of layer"),
        ("qwen3", {"tie_word_embeddings": "false"}, "tie_word_embeddings.*true or false"),
        ("qwen3", {"tie_word_embeddings": False}, "lm_head.weight.*tie_word_embeddings"),
        ("qwen3", {"num_hidden_layers": 4}, "layer_types must have"),
        ("qwen2", {"max_window_layers": 0}, "'max_window_layers'.*override layer_types too"),
        ("qwen3.5", {"full_attention_interval": 7}, "override layer_types too"),
        ("llama", {"sliding_window": 8}, "'sliding_window', which this model does not read"),
        ("gemma2", {"hidden_act": "relu"}, "'hidden_act'.*'hidden_activation'"),
        ("opt", {"rope_theta": 5.0}, "'rope_theta'"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(checkpoint, name, overrides, message):
    with pytest.raises(ValueError, match=message):
        output_of(checkpoint(name), overrides)


class WithOwnField(Llama):
    def __init__(self, config):
        super().__init__(config)
        self.norm.eps = config.get("final_eps", self.norm.eps)


def test_a_registered_class_takes_the_fields_that_it_reads(checkpoint, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", dict(registry._architectures))
    stepgraph.register_model("LlamaForCausalLM", WithOwnField)
    output = output_of(checkpoint("llama"), {"final_eps": 10.0})
    assert logprob_errors(checkpoint("llama"), output).max() > 0.01
    with pytest.raises(ValueError, match="'final_epsilon'"):
        output_of(checkpoint("llama"), {"final_epsilon": 10.0})


def test_overrides_that_vllms_examples_use(tiny):
    overrides = {"rope_parameters": YARN, "max_model_len": 200, "is_matryoshka": True}
    for argument, length in ((None, 200), (100, 100)):
        with small_llm(tiny, hf_overrides=overrides, max_model_len=argument) as llm:
            assert llm.max_model_len == length


class WithOwnDefault(Llama):
    defaults: ClassVar = Llama.defaults | {"eos_token_id": 2}


def test_a_registered_class_takes_a_field_of_another_type_than_its_default(checkpoint, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", dict(registry._architectures))
    stepgraph.register_model("LlamaForCausalLM", WithOwnDefault)
    output = output_of(checkpoint("llama"), {"eos_token_id": [2, 3]})
    assert logprob_errors(checkpoint("llama"), output).max() < 1e-3


def test_an_encoder_stays_one_whatever_its_model_type():
    fields = {"architectures": ["RobertaModel"], "model_type": "camembert"}
    assert registry.architectures_of(fields) == ["RobertaModel"]
