"""Tool calls and reasoning from an engine, through `chat` and the batch command."""

import contextlib
import json

import duckdb
import jsonschema
import pytest

from stepgraph import SamplingParams
from stepgraph.cli import generate
from stepgraph.cli.main import main
from tests.checkpoints import EOS, TEMPLATE, tokenizer
from tests.cli.conftest import by_index, write_rows
from tests.engines import small_llm
from tests.runtime.sampling.script import Script
from tests.runtime.text.parsing.answers import QUESTION, calls_of, named, summary, tool

TOOLS = [
    tool("tide", {"port": {"enum": ["Oslo", "Hull"]}}, required=["port"]),
    tool("bell", {"loud": {"type": "boolean"}}),
]
PARSERS = {"tool_call_parser": "mistral", "reasoning_parser": "qwen3"}
ANSWER = '<think>Moon.</think>Wait.[TOOL_CALLS]tide[ARGS]{"port": "Oslo"}'
PARSED = ("Moon.", "Wait.", [("tide", '{"port": "Oslo"}')])
THINKING_TEMPLATE = TEMPLATE + "<think>\n"
SHORT = {"max_tokens": 300, "seed": 0}


@pytest.fixture(scope="module")
def mistral_tokenizer(tmp_path_factory):
    """As Mistral's, it has special tokens for markers."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer().save_pretrained(folder)
    wrapped = type(tokenizer()).from_pretrained(folder)
    wrapped.add_tokens(["[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.fixture(scope="module")
def arguments(mistral_tokenizer):
    longer = {"max_model_len": 1024, "hf_overrides": {"max_position_embeddings": 1024}}
    return {"tokenizer": mistral_tokenizer.name_or_path, **longer, **PARSERS}


@pytest.fixture(scope="module")
def parsing_llm(tiny, arguments):
    with small_llm(tiny, logits_processors=[Script], **arguments) as llm:
        yield llm


@pytest.fixture(scope="module")
def script(mistral_tokenizer):
    """The sampling fields that make the model write a text, where a grammar allows it."""

    def fields(text):
        ids = mistral_tokenizer.encode(text, add_special_tokens=False)
        return SHORT | {"extra_args": {"script": [*ids, EOS]}}

    return fields


def messages_of(llm, fields, tools=TOOLS, **options):
    (output,) = llm.chat(QUESTION, SamplingParams(**fields), False, tools=tools, **options)
    assert {completion.finish_reason for completion in output.outputs} == {"stop"}
    return [completion.message for completion in output.outputs]


def valid_names(message):
    schemas = {x["function"]["name"]: x["function"]["parameters"] for x in TOOLS}
    for name, values in calls_of(message):
        jsonschema.validate(values, schemas[name])
    return [name for name, _ in calls_of(message)]


def test_auto_and_none(parsing_llm, script):
    (message,) = messages_of(parsing_llm, script(ANSWER))
    assert summary(message) == PARSED
    (message,) = messages_of(parsing_llm, script(ANSWER), tool_choice="none")
    assert summary(message) == ("Moon.", 'Wait.tide{"port": "Oslo"}', [])


def test_a_message_goes_back_into_the_conversation(parsing_llm, script):
    (message,) = messages_of(parsing_llm, script(ANSWER))
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Four."}
    params = [SamplingParams(**script(text)) for text in ("At four.", "Ask.")]
    chats = [[*QUESTION, message, result], QUESTION]
    outputs = parsing_llm.chat(chats, params, False, tools=TOOLS)
    assert '"arguments": {"port": "Oslo"}}]\n[tool] Four.' in outputs[0].prompt
    assert [x.outputs[0].message["content"] for x in outputs] == ["At four.", "Ask."]


def test_a_random_model_is_forced_to_call_without_any_parser(llm):
    tools = [{"name": "bell"}]
    fields = {"max_tokens": 100, "seed": 0, "n": 2}
    for message in messages_of(llm, fields, tools, tool_choice=named("bell")):
        assert (message["content"], calls_of(message)) == (None, [("bell", {})])


def test_required_allows_several_calls_unless_told_otherwise(parsing_llm, script):
    calls = [{"name": "bell", "arguments": {}}, {"name": "tide", "arguments": {"port": "Hull"}}]
    fields = script(json.dumps(calls))
    (several,) = messages_of(parsing_llm, fields, tool_choice="required")
    (one,) = messages_of(parsing_llm, fields, tool_choice="required", parallel_tool_calls=False)
    assert (valid_names(several), valid_names(one)) == (["bell", "tide"], ["bell"])


def test_a_forced_call_follows_the_thinking(parsing_llm, script):
    fields = script('Say "[{" now</think>') | {"n": 2}
    options = {"tool_choice": named("tide"), "chat_template": THINKING_TEMPLATE}
    for message in messages_of(parsing_llm, fields, **options):
        assert (message["reasoning"], valid_names(message)) == ('Say "[{" now', ["tide"])


def test_a_schema_that_cannot_be_enforced_is_blamed_on_tools(parsing_llm):
    tools = [tool("tide", {"port": {"not": {"const": "Oslo"}}})]
    with pytest.raises(ValueError, match=r"^tools.*not"):
        messages_of(parsing_llm, SHORT, tools, tool_choice="required")


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    [
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"distributed_executor_backend": "mp"},
    ],
    ids=["speculation", "worker process"],
)
def test_sampled_calls_after_a_thinking_budget(tiny, arguments, engine):
    fields = SHORT | {"n": 4, "thinking_token_budget": 6}
    options = {"chat_template": THINKING_TEMPLATE, "parallel_tool_calls": False}
    with small_llm(tiny, **arguments, **engine) as llm:
        required = messages_of(llm, fields, tool_choice="required", **options)
        chosen = messages_of(llm, fields, tool_choice=named("bell"), **options)
    assert [len(valid_names(message)) for message in required] == [1] * 4
    assert [valid_names(message) for message in chosen] == [["bell"]] * 4
    assert all(x["reasoning"] and x["content"] is None for x in required + chosen)


@pytest.fixture
def job(parsing_llm, tiny, arguments, tmp_path, monkeypatch):
    """Runs a command on these rows and the module's engine. Returns its status."""
    monkeypatch.setattr(generate, "load", lambda config: contextlib.nullcontext(parsing_llm))

    def run(rows, *flags, command=("generate",), engine=()):
        given = write_rows(tmp_path / "rows.jsonl", rows)
        settings = json.dumps(arguments | dict(engine))
        return main([*map(str, [*command, tiny, "-i", given, "--engine", settings, *flags])])

    return run


def test_the_batch_command(job, script, tmp_path, capfd):
    chat = {"messages": QUESTION, "tools": TOOLS}
    rows = [
        chat | script(ANSWER),
        chat | script(ANSWER) | {"include_reasoning": False, "n": 2},
        chat | SHORT | {"tool_choice": named("bell")},
        {"messages": QUESTION, "chat_template": THINKING_TEMPLATE}
        | {"response_format": {"type": "json_object"}, **script('{}</think>{"a": 1}')},
        chat | {"tool_choice": "required", "tools": [tool("f", {"x": {"not": {"const": 1}}})]},
    ]
    target = tmp_path / "out.parquet"
    assert job(rows, "-o", target) == 1
    *records, refused = by_index((tmp_path / "out.parquet.results.jsonl").read_text())
    auto, hiding, forced, value = (record["outputs"][0] for record in records)
    assert (summary(auto["message"]), auto["finish_reason"]) == (PARSED, "tool_calls")
    assert summary(hiding["message"]) == (None, *PARSED[1:])
    assert (valid_names(forced["message"]), forced["finish_reason"]) == (["bell"], "stop")
    assert "json" not in forced and value["json"] == {"a": 1}
    assert refused["error"].startswith("tools")

    table = duckdb.execute("select messages_json, raw from read_parquet(?)", [str(target)])
    first, second, *_ = table.fetchall()
    assert (json.loads(first[0]), first[1]) == ([*QUESTION, auto["message"]], None)
    assert json.loads(second[1]) == records[1]

    capfd.readouterr()
    assert job(rows, "-o", target, "--resume", engine={"tool_call_parser": "hermes"}) == 2
    assert "tool_call_parser" in capfd.readouterr().err
    assert job(rows[2:3] + rows[4:], "--check") == 1
    assert capfd.readouterr().out == f"line 2: {refused['error']}\n"


def test_run_batch_writes_openais_messages(job, script, tmp_path):
    body = {"messages": QUESTION, "tools": TOOLS, "tool_choice": "auto", **script(ANSWER)}
    row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    assert job([row], "-o", tmp_path / "out.jsonl", command=("run-batch", "--model")) == 0
    answer = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]
    assert summary(answer["choices"][0]["message"]) == PARSED
    types = pytest.importorskip("openai.types.chat")
    (choice,) = types.ChatCompletion.model_validate(answer, strict=True).choices
    assert choice.finish_reason == "tool_calls"
    assert choice.message.tool_calls[0].function.name == "tide"


def test_response_format_takes_both_shapes_of_structural_tag(job, script, capfd):
    schema = {"const": 7}
    tag = {"begin": "<n>", "end": "</n>"}
    content = {"type": "json_schema", "json_schema": schema}
    shapes = [
        {"structures": [tag | {"schema": schema}], "triggers": ["<n>"]},
        {"format": {"type": "tag", "content": content, **tag}},
        {"format": {"type": "tags"}},
    ]
    row = {"prompt": "Hi", **script("<n>8"), "max_tokens": 12}
    assert job([row | {"response_format": {"type": "structural_tag", **x}} for x in shapes]) == 1
    *records, refused = by_index(capfd.readouterr().out)
    assert [x["outputs"][0]["text"][:8] for x in records] == ["<n>7</n>"] * 2
    assert "structural_tag" in refused["error"]
