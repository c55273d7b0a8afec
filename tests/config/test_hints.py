"""A message about an unknown name says what was meant, or suggests nothing."""

import dataclasses

import pytest

from stepgraph import LLM, SamplingParams, StructuredOutputsParams
from stepgraph.config import EngineConfig, checks

NO_HINT = "no known name is like it"


def hint_of(function, *arguments, name):
    with pytest.raises(TypeError, match=f"^unknown argument '{name}'; ") as refusal:
        function(*arguments, **{name: 1})
    return str(refusal.value).partition("; ")[2]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("max_tokens", "pass SamplingParams(max_tokens=...) to generate or chat"),
        ("max_new_tokens", "pass SamplingParams(max_tokens=...) to generate or chat"),
        ("do_sample", "pass SamplingParams(temperature=...) to generate or chat: temperature=0"),
        ("logprobs", "pass SamplingParams(logprobs=...)"),
        ("torch_dtype", "use 'dtype'"),
        ("max_length", "use 'max_model_len'"),
        ("device_map", "the current GPU is used"),
        ("device", "the current GPU is used"),
        ("load_in_4bit", "pass a quantized checkpoint"),
        ("tensor_paralel_size", "the nearest known one is 'tensor_parallel_size'"),
        ("tensor_parallel", "the nearest known one is 'tensor_parallel_size'"),
        ("MaxModelLen", "the nearest known one is 'max_model_len'"),
        ("prefix_caching", "the nearest known one is 'enable_prefix_caching'"),
        ("parallel_size", NO_HINT),
        ("token", NO_HINT),
        ("context_parallel_size", NO_HINT),
    ],
)
def test_an_argument_of_llm(name, hint):
    assert hint_of(LLM, "unread", name=name).startswith(hint)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("max_new_tokens", "use 'max_tokens'"),
        ("do_sample", "temperature=0 is greedy, and any other temperature samples"),
        ("temprature", "the nearest known one is 'temperature'"),
        ("top_a", NO_HINT),
        ("length_penalty", NO_HINT),
        ("torch_dtype", NO_HINT),
    ],
)
def test_an_argument_of_sampling_params(name, hint):
    assert hint_of(SamplingParams, name=name) == hint


def test_an_argument_of_structured_outputs():
    assert hint_of(StructuredOutputsParams, name="schema") == "use 'json'"


def test_a_few_known_names_are_listed_and_another_number_is_no_typo():
    known = ["layers.1.weight", "layers.0.weight"]
    listed = "the known ones are 'layers.0.weight', 'layers.1.weight'"
    assert checks.nearest("layers.10.weight", known) == listed
    assert checks.nearest(3, []) == NO_HINT


@pytest.mark.parametrize("config_class", [EngineConfig, SamplingParams])
def test_no_real_name_passes_for_a_typo_of_another(config_class):
    names = {field.name for field in dataclasses.fields(config_class)}
    names.discard("override_generation_config")  # it holds the whole of another name
    assert {checks.nearest(name, names - {name}) for name in names} == {NO_HINT}
