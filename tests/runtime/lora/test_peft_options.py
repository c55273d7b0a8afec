"""Each option of the installed PEFT gives PEFT's results, or is refused by name."""

import dataclasses
import json
import shutil
import typing

import pytest
from peft import LoraConfig

from stepgraph import LoRARequest
from stepgraph.runtime.lora import peft_config
from tests.engines import greedy, prompts_of, run, small_llm
from tests.runtime.lora.adapters import error_against_peft, save_adapter

REQUESTS = prompts_of(9), greedy(2, logprobs=2, prompt_logprobs=2)
REWRITE_THE_BASE = ("olora", "pissa", "corda", "astra", "loftq", "lora_ga")


@pytest.fixture(scope="module")
def engine(tiny):
    with small_llm(tiny, enable_lora=True) as llm:
        yield llm


@pytest.fixture
def edited(adapters, tmp_path_factory):
    """Makes a copy of an adapter whose config has other options."""

    def edit(**options):
        folder = tmp_path_factory.mktemp("edited")
        shutil.copytree(adapters["blocks"].lora_path, folder, dirs_exist_ok=True)
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | options))
        return LoRARequest("edited", 1, folder)

    return edit


def initializations():
    _, literal = typing.get_args(typing.get_type_hints(LoraConfig)["init_lora_weights"])
    return [name.replace("[number of iters]", "4") for name in typing.get_args(literal)]


def assert_matches_peft(engine, base, lora):
    (output,) = run(engine, *REQUESTS, lora_request=lora)
    assert error_against_peft(base, output) < 1e-3


def test_every_option_of_peft_is_classified_once():
    groups = peft_config.APPLIED_OPTIONS, peft_config.HARMLESS_OPTIONS
    classified = [name for group in (*groups, peft_config.UNSUPPORTED_OPTIONS) for name in group]
    assert {field.name for field in dataclasses.fields(LoraConfig)} - set(classified) == set()
    assert len(classified) == len(set(classified))


@pytest.mark.parametrize("method", [False, *initializations(), "lora_ga"])
def test_an_initialization_matches_peft_unless_it_rewrote_the_base(engine, tiny, edited, method):
    lora = edited(init_lora_weights=method)
    if str(method).startswith(REWRITE_THE_BASE):
        with pytest.raises(ValueError, match=f"init_lora_weights='{method}'"):
            run(engine, *REQUESTS, lora_request=lora)
    else:
        assert_matches_peft(engine, tiny, lora)


@pytest.mark.parametrize(
    "option",
    [
        {"init_lora_weights": "next_years_method"},
        {"use_next_years_variant": True},
        {"kasa_config": {}},  # PEFT reads it as KaSA with its defaults
        {"megatron_config": {"num_layers": 3}},
        {"target_modules": ["q_proj"]},
        {"target_modules": r".*\.mlp\..*"},
        {"exclude_modules": ["layers.1.mlp.up_proj"]},
        {"layers_to_transform": 0},
        {"alpha_pattern": {"(": 1}},
    ],
    ids=str,
)
def test_an_option_that_is_not_applied_is_refused_by_name(engine, edited, option):
    (name,) = option
    with pytest.raises(ValueError, match=f"cannot use the adapter.*{name}"):
        run(engine, *REQUESTS, lora_request=edited(**option))


def test_options_that_are_off_or_only_affect_training_are_accepted(engine, tiny, edited):
    older_and_newer = {"enable_lora": None, "merge_weights": True, "use_next_years_variant": False}
    of_trainers = {"unsloth_training_method": "qlora", "lorap_emb_lr": 1e-6}
    of_peft = {"lora_dropout": 0.5, "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    lora = edited(**of_peft, **older_and_newer, **of_trainers)
    assert_matches_peft(engine, tiny, lora)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear", "exclude_modules": r".*\.1\.mlp\..*"},
        {"target_modules": r".*\.[02]\.self_attn\.(q|o)_proj"},
        {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["v_proj"], "layers_to_transform": 2, "layers_pattern": "layers"},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"], "ensure_weight_tying": True},
    ],
    ids=range(6),
)
def test_layers_that_peft_selected_match_peft(engine, tiny, tmp_path, config):
    assert_matches_peft(engine, tiny, save_adapter(tiny, tmp_path, r=2, **config))
