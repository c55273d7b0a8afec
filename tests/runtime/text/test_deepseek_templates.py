"""The built-in templates of DeepSeek-V3.2 and V4. Expected prompts are their makers' encoders'."""

import copy
import hashlib
import json

import pytest

from stepgraph import SamplingParams
from stepgraph.config import EngineConfig
from stepgraph.runtime.assembly.request_checker import RequestChecker
from stepgraph.runtime.text.cached_tokenizer import CachedTokenizer
from stepgraph.runtime.text.chat.templates import read_built_in_template
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import EOS, tokenizer
from tests.engines import small_llm
from tests.runtime.sampling.script import Script
from tests.runtime.text.parsing.answers import QUESTION, TOOLS, calls_of, prepare, preparer
from tests.runtime.text.parsing.test_formats import CALLS, dsml

BLOCKS = {"deepseek_v32": "function_calls", "deepseek_v4": "tool_calls"}
BOS = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
ASKED = "<｜User｜>When is high water?<｜Assistant｜>"
EARLIER = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "reasoning": "Old.", "content": "Hi."},
    *QUESTION,
]
FUNCTIONS = [{"name": name, "arguments": json.dumps(values)} for name, values in CALLS]
CALLING = [
    *EARLIER,
    {
        "role": "assistant",
        "reasoning": "Moon.",
        "tool_calls": [{"id": x["name"], "function": x} for x in FUNCTIONS],
    },
    {"role": "tool", "tool_call_id": "clock", "content": "Noon."},
    {"role": "tool", "tool_call_id": "tide", "content": "Four."},
]
each_family = pytest.mark.parametrize("name", BLOCKS)


def render(name, messages, tools=None, **options):
    chats = preparer(chat_template=read_built_in_template(name))
    return prepare(chats, messages, options, tools=tools).prompt["prompt"]


@each_family
@pytest.mark.parametrize(
    ("options", "marker"),
    [
        ({}, "</think>"),
        ({"thinking": True}, "<think>"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "</think>"),
        ({"reasoning_effort": "high"}, "<think>"),
    ],
)
def test_thinking_is_off_unless_it_is_asked_for(name, options, marker):
    earlier = f"{BOS}Be brief.<｜User｜>Hello.<｜Assistant｜></think>Hi.{END}"
    assert render(name, EARLIER, **options) == earlier + ASKED + marker


@pytest.mark.parametrize(
    ("name", "old", "results", "digest"),
    [
        (
            "deepseek_v32",
            "</think>",
            "\n\n<function_results>\n<result>Four.</result>\n<result>Noon.</result>\n"
            "</function_results>\n\n",
            "7d8b10ee",
        ),
        (
            "deepseek_v4",
            "<think>Old.</think>",
            "<｜User｜><tool_result>Four.</tool_result>\n\n<tool_result>Noon.</tool_result>"
            "<｜Assistant｜>",
            "572d9f9c",
        ),
    ],
    ids=BLOCKS,
)
def test_tools_calls_and_results(name, old, results, digest):
    system, _, turns = render(name, CALLING, TOOLS, thinking=True).partition("<｜User｜>")
    assert hashlib.sha256(system.encode()).hexdigest()[:8] == digest
    assert turns == (
        f"Hello.<｜Assistant｜>{old}Hi.{END}{ASKED}<think>Moon.</think>\n\n{dsml(BLOCKS[name])}{END}"
        f"{results}<think>"
    )


def test_efforts_and_what_is_refused():
    assert "Absolute maximum" in render("deepseek_v4", QUESTION, reasoning_effort="max")
    with pytest.raises(ValueError, match="reasoning_effort must be"):
        render("deepseek_v4", QUESTION, reasoning_effort="hard")
    with pytest.raises(ValueError, match="no place for a message with the role 'critic'"):
        render("deepseek_v32", [*QUESTION, {"role": "critic", "content": "No."}])
    for key, value in ("tools", TOOLS), ("task", "title"):
        with pytest.raises(ValueError, match=f"no place for the key '{key}'"):
            render("deepseek_v4", [QUESTION[0] | {key: value}])
    parts = [{"type": "text", "text": text} for text in ("High", "water?")]
    assert "<｜User｜>High\nwater?<" in render("deepseek_v4", [{"role": "user", "content": parts}])


@pytest.fixture(scope="module")
def without_template(tmp_path_factory):
    wrapped = copy.deepcopy(tokenizer())
    wrapped.add_tokens(["｜DSML｜"], special_tokens=True)
    wrapped.chat_template = None
    wrapped.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return wrapped, str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant"), [("deepseek_v32", "deepseek-v3.2"), ("deepseek_v4", "deepseek-v4")]
)
def test_an_engine_chats_and_parses_by_default(checkpoint, without_template, name, variant):
    wrapped, folder = without_template
    answer = wrapped.encode(f"Moon.</think>\n\n{dsml(BLOCKS[name])}", add_special_tokens=False)
    params = SamplingParams(max_tokens=400, extra_args={"script": [*answer, EOS]})
    longer = {"max_model_len": 2048, "hf_overrides": {"max_position_embeddings": 2048}}
    with small_llm(
        checkpoint(variant), tokenizer=folder, logits_processors=[Script], **longer
    ) as llm:
        options = {"tools": TOOLS, "chat_template_kwargs": {"thinking": True}}
        (output,) = llm.chat(QUESTION, params, False, **options)
        by_transformers = llm.get_tokenizer().apply_chat_template(
            QUESTION, TOOLS, thinking=True, add_generation_prompt=True, tokenize=False
        )
    message = output.outputs[0].message
    assert output.prompt == by_transformers == render(name, QUESTION, TOOLS, thinking=True)
    assert (message["reasoning"], message["content"], calls_of(message)) == ("Moon.", None, CALLS)


@pytest.mark.slow
def test_lm_eval_has_the_template_of_chat(tiny, without_template):
    pytest.importorskip("lm_eval")
    from stepgraph.lm_eval import StepgraphLM

    arguments = {"tokenizer": without_template[1], "tokenizer_mode": "deepseek_v4"}
    with small_llm(tiny, **arguments) as llm:
        model = StepgraphLM(llm)
    assert model.apply_chat_template(QUESTION) == f"{BOS}{ASKED}</think>"
    begun = [*QUESTION, {"role": "assistant", "content": "At"}]
    assert model.apply_chat_template(begun, False) == f"{BOS}{ASKED}</think>At"
    with small_llm(tiny, chat_template="{{ messages[0].content }}", **arguments) as llm:
        assert StepgraphLM(llm).apply_chat_template(QUESTION) == QUESTION[0]["content"]


@pytest.mark.slow
def test_a_cached_tokenizer_has_it_only_for_its_model(without_template, tmp_path, monkeypatch):
    monkeypatch.setattr("stepgraph.runtime.text.tokenizer_cache._AUTO_TOKENIZER", "never imported")
    config = EngineConfig.from_arguments(
        {"model": without_template[1], "compilation_config": {"cache_dir": str(tmp_path)}}
    )
    expected = read_built_in_template("deepseek_v4")
    for architecture in "DeepseekV4ForCausalLM", "LlamaForCausalLM", "DeepseekV4ForCausalLM":
        loaded = Tokenizer.of_remote_engine(config, architecture)
        was_cached = isinstance(loaded.wrapped, CachedTokenizer)
        template = loaded.of_transformers().chat_template
        assert template == (expected if "V4" in architecture else None)
    assert was_cached


@pytest.mark.slow
def test_a_checkpoints_own_template_goes_first_unless_tokenizer_mode_names_ours(checkpoint):
    for mode, start in ("auto", "<s>[user]"), ("deepseek_v4", BOS):
        checker = RequestChecker(
            EngineConfig(model=str(checkpoint("deepseek-v4")), tokenizer_mode=mode)
        )
        assert checker.chat_renderer.render_one(QUESTION, {})["prompt"].startswith(start)
        checker.close()
