"""The names, signatures, commands and flags of the last release are all still there."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import stepgraph
from tests.release.record import fields_of, fields_taken_by, flags_of

RELEASE = json.loads(Path(__file__).with_name("interface.json").read_text())
NEEDS = {"stepgraph.lm_eval": "lm_eval", "stepgraph.ray": "ray", "stepgraph.trl": "trl"}
PASSES = [
    "fuse_rotation",
    "fuse_projections",
    "fuse_norms",
    "fuse_adapters",
    "fuse_residuals",
    "fuse_expert_sums",
]
SPLITTING_OPS = ["attention", "latent_attention", "full_attention", "cross_attention"]
METRICS = [
    "prompt_tokens",
    "generation_tokens",
    "prefix_cache_hits",
    "num_preemptions",
    "request_success",
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "time_to_first_token_seconds",
    "e2e_request_latency_seconds",
    "spec_decode_num_drafts",
    "spec_decode_num_draft_tokens",
    "spec_decode_num_accepted_tokens",
    "spec_decode_num_accepted_tokens_per_pos",
]


def assert_takes(function, written, is_method=False):
    """Every call that fitted the release's signature fits this one, and means the same."""
    namespace = {}
    exec(f"def released({written}): pass", namespace)
    released = inspect.signature(namespace["released"]).parameters.values()
    now = list(inspect.signature(function).parameters.values())[is_method:]
    by_name = {parameter.name: parameter for parameter in now}
    takes_any_keyword = any(x.kind is x.VAR_KEYWORD for x in now)
    for index, parameter in enumerate(released):
        if parameter.kind is parameter.VAR_KEYWORD:
            continue  # the docs list those keywords, and other tests pass them
        if parameter.kind is parameter.POSITIONAL_ONLY:
            assert now[index].kind <= parameter.POSITIONAL_OR_KEYWORD
            continue
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert (now[index].name, now[index].kind) == (parameter.name, parameter.kind)
        if parameter.name not in by_name:
            assert takes_any_keyword, f"{parameter.name} is gone"
        elif parameter.default is ...:
            assert by_name[parameter.name].default is not parameter.empty
        elif parameter.default is not parameter.empty:
            assert by_name[parameter.name].default == parameter.default
    required = {x.name for x in now if x.default is x.empty and "VAR" not in x.kind.name}
    assert required <= {parameter.name for parameter in released}


@pytest.mark.parametrize(
    "module_name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in NEEDS)) for x in RELEASE["modules"]],
)
def test_names_and_signatures(module_name):
    if module_name in NEEDS:
        pytest.importorskip(NEEDS[module_name])
    module = importlib.import_module(module_name)
    assert set(RELEASE["modules"][module_name]) <= set(module.__all__)
    for name in RELEASE["modules"][module_name]:
        value = getattr(module, name)
        promised = RELEASE["names"].get(f"{module_name}.{name}", {})
        if "call" in promised:
            assert_takes(value, promised["call"])
        holder = value(np.zeros(2)) if name == "EmbeddingOutput" else value  # `data` is set on init
        for field in promised.get("fields", []):
            assert field in fields_of(value) or hasattr(holder, field), f"{name}.{field} is gone"
        for method, written in promised.get("methods", {}).items():
            assert_takes(getattr(value, method), written, is_method=True)


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1, *, c=2: 0,
        lambda a, b=2, *, c=2: 0,
        lambda a, b=1: 0,
        lambda a, b=1, *, c, d: 0,
    ],
    ids=["order", "default", "gone", "required"],
)
def test_a_broken_signature_is_noticed(changed):
    assert_takes(lambda a, b=1, c=2, d=3: 0, "a, b=1, *, c=2")
    with pytest.raises(AssertionError):
        assert_takes(changed, "a, b=1, *, c=2")


@pytest.mark.parametrize("name", RELEASE["platform operations"])
def test_platform_operations(name):
    promised, reference = RELEASE["platform operations"][name], getattr(stepgraph.Platform(), name)
    assert_takes(reference, promised["call"])
    assert set(promised["takes"]) <= set(fields_taken_by(reference))
    # A user's operation is called with no more arguments than the release had.
    assert len(inspect.signature(reference).parameters) == len(promised["call"].split(", "))


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_commands_and_flags(command):
    assert set(RELEASE["commands"][command]) <= set(flags_of(command))


def test_counters():
    assert set(RELEASE["counters"]) <= set(dataclasses.asdict(stepgraph.compilation_counter))


def test_arguments_passes_splitting_operations_and_metrics(tiny):
    arguments = dict.fromkeys(RELEASE["LLM arguments"]) | {
        "model": tiny,
        "max_num_seqs": 2,
        "speculative_config": {"method": "ngram"},
        "compilation_config": {
            "mode": 0,
            "pass_config": dict.fromkeys(PASSES, False),
            "splitting_ops": [f"stepgraph::{name}" for name in SPLITTING_OPS],
        },
    }
    with stepgraph.LLM(**arguments) as llm:
        (output,) = llm.generate("The tide", stepgraph.SamplingParams(logprobs=2, ignore_eos=True))
        assert {f"stepgraph:{name}" for name in METRICS} <= {x.name for x in llm.get_metrics()}
        assert llm.llm_engine.model_config.max_model_len == llm.max_model_len
    logprobs = output.outputs[0].logprobs
    assert logprobs.token_ids.shape == logprobs.logprobs.shape == logprobs.ranks.shape == (16, 3)
