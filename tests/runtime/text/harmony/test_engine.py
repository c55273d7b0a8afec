"""The harmony format from an engine: through `chat`, the batch command and the server."""

import contextlib
import json
import re

import pytest

from stepgraph import SamplingParams, StructuredOutputsParams
from stepgraph.cli import generate
from stepgraph.cli.main import main
from tests.cli.conftest import by_index, write_rows
from tests.engines import small_llm
from tests.runtime.sampling.script import Script
from tests.runtime.text.harmony.vocabularies import (
    CALL,
    FINAL,
    THOUGHT,
    ids_of,
    small_tokenizer,
    spelled,
)
from tests.runtime.text.parsing.answers import QUESTION, named, summary
from tests.runtime.text.parsing.test_engine import TOOLS, valid_names

pytestmark = pytest.mark.slow

PORT = '{"port": "Oslo"}'
CALLING = f"{THOUGHT}{CALL}{PORT}<|call|>"
CALLED = ("Moon.", None, [("tide", PORT)])
SCHEMA = {
    "type": "object",
    "properties": {"high": {"type": "boolean"}},
    "required": ["high"],
    "additionalProperties": False,
}
STRAYING = f"Moon.<|end|><|start|>assistant{CALL}"
"""After a prompt that opens the analysis, towards a channel that a grammar does not allow."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    small_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def arguments(folder):
    longer = {"max_model_len": 1024, "hf_overrides": {"max_position_embeddings": 1024}}
    return {"tokenizer": folder, **longer}


@pytest.fixture(scope="module")
def llm(tiny, arguments):
    with small_llm(tiny, logits_processors=[Script], **arguments) as llm:
        yield llm


def script(text, **fields):
    return {"max_tokens": 300, "seed": 0, "extra_args": {"script": ids_of(text)}} | fields


def answer(llm, fields, messages=QUESTION, **options):
    (completion,) = llm.chat(messages, SamplingParams(**fields), False, **options)[0].outputs
    assert completion.finish_reason == "stop"
    return completion.message


def test_a_call_its_result_and_the_answer(llm):
    message = answer(llm, script(CALLING), tools=TOOLS)
    assert summary(message) == CALLED
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Four."}
    params = SamplingParams(**script(f"{FINAL}At four.<|return|>"))
    (output,) = llm.chat([*QUESTION, message, result], params, False, tools=TOOLS)
    assert "to=tide<|message|>Moon.<|end|><|start|>tool<|message|>Four." in output.prompt
    assert output.outputs[0].message == {"role": "assistant", "content": "At four."}
    assert output.outputs[0].text == f"{FINAL}At four."


def test_a_stop_string_and_a_continued_message(llm):
    assert answer(llm, script(f"{THOUGHT}{FINAL}At four.", stop=" four"))["content"] == "At"
    messages = [*QUESTION, {"role": "assistant", "content": "Close"}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert answer(llm, script(" to=4<|return|>"), messages, **options)["content"] == " to=4"


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ({"json": SCHEMA}, r'\s*\{\s*"high"\s*:\s*(true|false)\s*\}\s*'),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"choice": ["high", "low"]}, "high|low"),
        ({"grammar": 'root ::= "a" [bc]'}, "a[bc]"),
        ({"structural_tag": {"format": {"type": "const_string", "value": "<n>"}}}, "<n>"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_grammar_holds_on_the_final_channel(llm, grammar, pattern):
    fields = script(STRAYING, structured_outputs=StructuredOutputsParams(**grammar))
    message = answer(llm, fields)
    assert message["reasoning"] == "Moon." and re.fullmatch(pattern, message["content"])


def test_a_grammar_that_spells_channels_holds_from_the_first_token(llm):
    tag = {"format": {"type": "const_string", "value": f"{FINAL}Four."}}
    fields = script(THOUGHT, structured_outputs=StructuredOutputsParams(structural_tag=tag))
    assert summary(answer(llm, fields)) == (None, "Four.", [])


def test_a_forced_call_follows_the_analysis(llm):
    straying = script(f"Moon.<|end|><|start|>assistant{FINAL}No.<|return|>")
    message = answer(llm, straying, tools=TOOLS, tool_choice=named("bell"))
    assert summary(message)[:2] == ("Moon.", None) and valid_names(message) == ["bell"]
    fields = script(f"{STRAYING}{PORT}<|call|>")
    assert summary(answer(llm, fields, tools=TOOLS, tool_choice="required")) == CALLED
    tools = [{"name": "tide", "parameters": {"properties": {"port": {"not": {"const": 1}}}}}]
    with pytest.raises(ValueError, match=r"^tools.*not"):
        answer(llm, fields, tools=tools, tool_choice="required")


def test_a_budget_ends_the_analysis(llm):
    header, thought = ids_of("<|channel|>analysis<|message|>"), spelled("Moon")
    rest = ids_of(f"<|start|>assistant{FINAL}Four.<|return|>")
    fields = script("", thinking_token_budget=3, extra_args={"script": header + thought + rest})
    assert summary(answer(llm, fields)) == ("Moo", "Four.", [])


@pytest.mark.parametrize(
    "engine",
    [{}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}],
    ids=["plain", "speculation"],
)
def test_a_random_model_under_a_budget_and_a_grammar(tiny, arguments, engine):
    """The earlier answer has the header, so n-gram lookup drafts it."""
    messages = [*QUESTION, {"role": "assistant", "content": "high"}, *QUESTION]
    banned = dict.fromkeys(ids_of("<|start|><|channel|><|message|><|end|>"), -20)  # unless forced
    fields = {"max_tokens": 300, "seed": 0, "n": 3, "thinking_token_budget": 6}
    fields["logit_bias"] = banned
    choice = StructuredOutputsParams(choice=["high", "low"])
    with small_llm(tiny, **arguments, **engine) as llm:
        (chosen,) = llm.chat(messages, SamplingParams(**fields, structured_outputs=choice), False)
        options = {"tools": TOOLS, "tool_choice": "required"}
        (called,) = llm.chat(messages, SamplingParams(**fields), False, **options)
    assert all(x.message["content"] in ("high", "low") for x in chosen.outputs)
    assert [len(valid_names(x.message)) for x in called.outputs] == [1] * 3
    (end,) = ids_of("<|end|>")
    assert {x.token_ids.index(end) for x in chosen.outputs + called.outputs} == {6}


def test_the_batch_command(llm, tiny, arguments, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(generate, "load", lambda config: contextlib.nullcontext(llm))
    value = f'Moon.<|end|><|start|>assistant{FINAL}{{"a": 1}}<|return|>'
    rows = [
        {"messages": QUESTION, "tools": TOOLS, "reasoning_effort": "low", **script(CALLING)},
        {"messages": QUESTION, "response_format": {"type": "json_object"}, **script(value)},
        {"messages": QUESTION, "reasoning_effort": "none"},
    ]
    given = write_rows(tmp_path / "rows.jsonl", rows)
    assert main(["generate", str(tiny), "-i", str(given), "--engine", json.dumps(arguments)]) == 1
    called, valued, refused = by_index(capfd.readouterr().out)
    (output,) = called["outputs"]
    assert "Reasoning: low" in called["prompt"]
    assert (summary(output["message"]), output["finish_reason"]) == (CALLED, "tool_calls")
    assert valued["outputs"][0]["json"] == {"a": 1}
    assert "reasoning_effort" in refused["error"]


def test_openais_client(tiny, folder):
    pytest.importorskip("openai")
    pytest.importorskip("fastapi")
    import openai
    import pydantic

    from tests.server.servers import serving

    class Tide(pydantic.BaseModel):
        high: bool

    def request(text, **fields):
        extra = {"vllm_xargs": {"script": ids_of(text)}}
        return {"model": "tiny", "messages": QUESTION, "seed": 0, "extra_body": extra} | fields

    processor = ["--logits-processors", f"{Script.__module__}:Script"]
    with serving(tiny, "--tokenizer", folder, *processor) as server:
        completions = server.openai.chat.completions
        for fields, expected, reason in [
            (request(f"{THOUGHT}{FINAL}Four.<|return|>"), ("Moon.", "Four.", []), "stop"),
            (request(CALLING, tools=TOOLS, reasoning_effort="high"), CALLED, "tool_calls"),
            (request(STRAYING + PORT, tools=TOOLS, tool_choice=named("tide")), CALLED, "stop"),
        ]:
            (whole,) = completions.create(**fields).choices
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in completions.create(**fields, stream=True):
                state.handle_chunk(chunk)
            for choice in whole, state.current_completion_snapshot.choices[0]:
                message = choice.message.model_dump(exclude_none=True)
                message["content"] = choice.message.content or None
                assert (summary(message), choice.finish_reason) == (expected, reason)

        value = f'Moon.<|end|><|start|>assistant{FINAL}{{"high":true}}'
        (choice,) = completions.parse(**request(value), response_format=Tide).choices
        assert (choice.message.parsed, choice.message.reasoning) == (Tide(high=True), "Moon.")
        with pytest.raises(openai.BadRequestError) as refusal:
            completions.create(**request("", reasoning_effort="minimal"))
        assert refusal.value.param == "reasoning_effort"
