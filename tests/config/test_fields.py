"""A field is declared once, and the config classes behave as plain dataclasses."""

import dataclasses
import inspect
import pickle
from pathlib import Path

import pytest

from stepgraph import (
    CompilationConfig,
    CompilationMode,
    KVTransferConfig,
    ReasoningConfig,
    SamplingParams,
    SpeculativeConfig,
)
from stepgraph.config import EngineConfig
from stepgraph.config.fields import declarations

PUBLIC = [CompilationConfig, KVTransferConfig, ReasoningConfig, SamplingParams, SpeculativeConfig]
NGRAM = {"method": "ngram"}
ON_HOST = {"kv_connector": "OffloadingConnector"}
SHARED_EXPERTS = {"data_parallel_size": 2, "enable_expert_parallel": True}


def config_of(**arguments):
    return EngineConfig.from_arguments({"model": "unread"} | arguments)


@pytest.mark.parametrize("config_class", [EngineConfig, *PUBLIC])
def test_each_field_has_a_description_and_a_default_that_passes_its_check(config_class):
    declared = declarations(config_class)
    assert len(declared) == len(dataclasses.fields(config_class)) - (
        config_class is EngineConfig
    )  # without_effect
    for field in declared:
        assert field.description.endswith(".")
        assert "\n" not in field.description
        if field.default not in (None, dataclasses.MISSING):
            field.check(field.name, field.default)


@pytest.mark.parametrize("config_class", PUBLIC)
def test_help_shows_plain_types_and_descriptions(config_class):
    assert "Annotated" not in str(inspect.signature(config_class))
    assert all(field.description in config_class.__doc__ for field in declarations(config_class))


def test_none_means_the_default():
    nothing = dict.fromkeys(field.name for field in declarations(EngineConfig)[1:])
    assert config_of(**nothing) == EngineConfig(model="unread")
    config = config_of(speculative_config=NGRAM | {"num_speculative_tokens": None})
    assert config.speculative_config.num_speculative_tokens == 3


def test_checks_store_one_form_of_a_value():
    config = config_of(model=Path("a/b"), dtype="half", compilation_config=0, devices=(1,))
    assert config.model == "a/b"
    assert config.dtype == "float16"
    assert config.compilation_config.mode is CompilationMode.NONE
    assert config.devices == [1]


def test_a_config_pickles_and_is_checked_again_when_replaced():
    config = config_of(speculative_config=NGRAM, kv_transfer_config=ON_HOST, max_num_seqs=4)
    assert pickle.loads(pickle.dumps(config)) == config
    assert EngineConfig.from_arguments(vars(config)) == config
    assert dataclasses.replace(config, max_num_seqs=8).max_num_seqs == 8
    with pytest.raises(ValueError, match="max_num_seqs must be an integer from 1 to 8192, not 0"):
        dataclasses.replace(config, max_num_seqs=0)


def test_a_nested_config_is_copied_and_checked_again():
    given = SpeculativeConfig(method="ngram")
    config = config_of(speculative_config=given)
    given.num_speculative_tokens = 0
    assert config.speculative_config.num_speculative_tokens == 3
    with pytest.raises(ValueError, match="num_speculative_tokens must be"):
        config_of(speculative_config=given)
    with pytest.raises(TypeError, match="the nearest known one is 'method'"):
        config_of(speculative_config={"methd": "ngram"})


def test_a_subclass_may_add_plain_fields():
    @dataclasses.dataclass(kw_only=True)
    class Labelled(ReasoningConfig):
        label: str = ""

    assert Labelled(label="a").label == "a"
    with pytest.raises(ValueError, match="reasoning_end_str must be a string"):
        Labelled(reasoning_end_str=1)


def test_refuse_names_an_argument_that_asks_for_something():
    names = ["logits_processors", "runner", "max_logprobs"]
    config_of(runner="generate").refuse(names, "this model")
    with pytest.raises(ValueError, match="max_logprobs cannot be used with this model"):
        config_of(max_logprobs=5).refuse(names, "this model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_loras": 2}, "need enable_lora=True"),
        ({"tensor_parallel_size": 64, "data_parallel_size": 64}, "the product of the parallel"),
        ({"devices": [0, 1]}, "a GPU for each of the 1 ranks"),
        ({"devices": [0], "distributed_executor_backend": "uni"}, "runs one rank"),
        ({"enable_expert_parallel": True, "pipeline_parallel_size": 2}, "needs a tensor_parallel"),
        ({"batch_invariant": True, "tensor_parallel_size": 2}, "batch_invariant cannot go with"),
        ({"speculative_config": NGRAM, "pipeline_parallel_size": 2}, "speculation cannot go with"),
        ({"speculative_config": NGRAM} | SHARED_EXPERTS, "speculation cannot go with"),
        ({"speculative_config": NGRAM | {"draft_tensor_parallel_size": 2}}, "must be 1 or tensor"),
        ({"kv_transfer_config": ON_HOST, "tensor_parallel_size": 2}, "needs the whole model"),
        ({"kv_transfer_config": ON_HOST} | SHARED_EXPERTS, "needs the whole model"),
        ({"kv_transfer_config": ON_HOST, "enable_prefix_caching": False}, "leave prefix caching"),
    ],
)
def test_arguments_that_clash_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        config_of(**arguments)
