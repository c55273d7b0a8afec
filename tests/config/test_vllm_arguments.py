"""Every argument of vLLM's works, is listed as having no effect, or is refused as unsupported."""

import io
import json
from pathlib import Path

import pytest

from stepgraph import CompilationConfig, CompilationMode, EngineArgs
from stepgraph.benchmarks.environment import describe_environment
from stepgraph.cli.main import main
from stepgraph.config import EngineConfig, vllm_arguments
from stepgraph.config.fields import declarations
from tests.engines import engine_of, small_llm

NAMES = Path(__file__).with_name("vllm-0.26-arguments.txt").read_text().split()
SAMPLES = {bool: True, int: 2, float: 2.0, str: "x", dict: {"x": 1}}
TOKEN = "hf_not_a_real_token"


def config_of(**arguments):
    return EngineConfig.from_arguments({"model": "unread"} | arguments)


def test_each_name_is_in_just_one_table():
    ours = [field.name for field in declarations(EngineConfig)]
    tables = [vllm_arguments.ALIASES, vllm_arguments.NO_EFFECT, vllm_arguments.UNSUPPORTED]
    listed = [name for table in (ours, *tables) for name in table]
    assert len(listed) == len(set(listed))
    assert set(NAMES) <= {*ours, *vllm_arguments.TYPES}
    nothing = dict.fromkeys(NAMES) | {"model": "unread"}
    assert config_of(**nothing) == EngineArgs(**nothing).create_engine_config() == config_of()


def test_an_argument_without_effect_changes_nothing_else():
    for name, kind in vllm_arguments.NO_EFFECT.items():
        config = config_of(**{name: SAMPLES.get(kind, [1])})
        assert config == EngineConfig(model="unread", without_effect=(name,))
        assert EngineConfig.from_arguments(vars(config)) == config


def test_an_unsupported_argument_is_refused_only_if_it_asks_for_something():
    for name, argument in vllm_arguments.UNSUPPORTED.items():
        with pytest.raises(ValueError, match=f"^{name}=.* is not supported: "):
            config_of(**{name: SAMPLES.get(argument.type, ["x"])})
        for value in (argument.type(), *argument.accepted):
            assert config_of(**{name: value}) == config_of()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"task": "embed"}, {"runner": "pooling", "pooler_config": {"task": "embed"}}),
        ({"convert": "classify", "runner": "auto"}, {"runner": "pooling"}),
        ({"convert": "none", "max_model_len": -1, "worker_extension_cls": ""}, {}),
        ({"device_ids": [1]}, {"devices": [1]}),
        ({"tokens_only": True}, {"skip_tokenizer_init": True}),
        ({"rope_theta": 5.0}, {"hf_overrides": {"rope_theta": 5.0}}),
        (
            {"structured_outputs_config": {"reasoning_parser": "qwen3"}},
            {"reasoning_parser": "qwen3"},
        ),
        (
            {"spec_method": "ngram", "spec_tokens": 2},
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        ),
        (
            {"cudagraph_capture_sizes": [2], "compilation_config": 2},
            {"compilation_config": {"mode": 2, "cudagraph_capture_sizes": [2]}},
        ),
    ],
)
def test_another_name_for_a_setting(theirs, ours):
    assert config_of(**theirs) == config_of(**ours)


def test_an_alias_leaves_the_callers_config_alone():
    given = CompilationConfig(mode=2)
    config = config_of(compilation_config=given, max_cudagraph_capture_size=8).compilation_config
    assert (config.mode, config.max_cudagraph_capture_size) == (CompilationMode(2), 8)
    assert given.max_cudagraph_capture_size is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "embed", "runner": "generate"}, "task contradicts runner"),
        ({"convert": "transcribe"}, "convert must be one of"),
        ({"spec_method": "mtp", "speculative_config": {"method": "ngram"}}, "contradicts method"),
        ({"structured_outputs_config": {"enable_in_reasoning": True}}, "is not supported"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        config_of(**arguments)


def test_the_variable_for_batch_invariance_is_only_a_default(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert config_of().batch_invariant
    assert EngineArgs("unread").create_engine_config().batch_invariant
    assert not config_of(batch_invariant=False).batch_invariant
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "yes")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT must be one of"):
        config_of()


def test_an_engine_lists_what_has_no_effect_and_never_shows_the_token(tiny):
    arguments = {
        "swap_space": 4,
        "attention_backend": "FLASH_ATTN",
        "compilation_config": {"mode": 0, "custom_ops": ["all"]},
        "override_generation_config": {"temperature": 0.25, "max_new_tokens": 3},
        "generation_config": "vllm",
        "hf_token": TOKEN,
    }
    with small_llm(tiny, **arguments) as llm:
        llm.explain(text := io.StringIO())
        defaults = llm.get_default_sampling_params()
        engine = engine_of(llm)
        environment = describe_environment(engine.config, engine.plan, [])
        shown = [llm, llm.llm_engine.model_config, engine.config, EngineArgs(tiny, **arguments)]
    listed = [line.split()[0] for line in text.getvalue().splitlines() if "has no effect" in line]
    assert listed == ["attention_backend", "compilation_config.custom_ops", "swap_space"]
    assert (defaults.temperature, defaults.max_tokens) == (0.25, 3)
    assert TOKEN not in repr([text.getvalue(), environment, shown])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"temprature": 1}, "nearest known one is 'temperature'"),
        ({"top_p": 2}, "in override_generation_config, top_p must be"),
        ({"num_beams": 2}, "num_beams is not supported"),
    ],
)
def test_a_bad_generation_override_is_named(tiny, overrides, message):
    with pytest.raises(ValueError, match=message):
        small_llm(tiny, override_generation_config=overrides)


@pytest.mark.slow
def test_a_job_records_its_template_and_not_its_token(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STEPGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "The tide"}\n')
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")

    def generate(**arguments):
        engine = json.dumps({"chat_template": str(template), "enforce_eager": True} | arguments)
        files = ["-i", str(prompts), "-o", str(tmp_path / "results.jsonl")]
        return main(["generate", str(tiny), *files, "--resume", "--engine", engine])

    assert generate(hf_token=TOKEN, swap_space=4) == 0
    assert not any(TOKEN.encode() in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())
    assert generate(download_dir=str(tmp_path)) == 0
    template.write_text("{{ messages[0].role }}")
    assert generate() == 2
    assert "engine.chat_template was" in capsys.readouterr().err
