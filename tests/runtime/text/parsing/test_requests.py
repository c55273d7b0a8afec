"""What a request's tools and choices do to its prompt and params, and which are refused."""

import json

import jsonschema
import pydantic
import pytest

from stepgraph import LLM, ReasoningConfig, SamplingParams, StructuredOutputsParams
from stepgraph.config import EngineConfig
from tests.runtime.text.parsing.answers import (
    QUESTION,
    TOOLS,
    calls_of,
    named,
    prepare,
    preparer,
    read,
    tool,
)

JSON = SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True))
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "A"}'}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "At four."},
]
TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("request_fields", "error"),
    [
        ({"tool_choice": "any"}, "tool_choice must be 'auto', 'none', 'required' or"),
        ({"tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"tool_choice": named("tides")}, "'tides', which is not in tools.*'tide'"),
        ({"tool_choice": "required", "tools": []}, "it needs tools"),
        ({"tool_choice": "required", "params": JSON}, "cannot go with response_format"),
        ({"tool_choice": "required", "params": SamplingParams(detokenize=False)}, "detokenize"),
        ({"tool_choice": "required", "tools": [tool("f", {}, type="array")]}, "type 'object'"),
        ({"tools": "tide"}, "tools must be"),
        ({"tools": [5]}, r"tools\[0\] must be"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
        ({"tools": [{"function": {}}]}, r"tools\[0\].function.name"),
        ({"tools": [{"name": "f", "parameters": 1}]}, r"tools\[0\].parameters"),
        ({"tools": [TOOLS[0], tool("tide", {})]}, "two different functions named 'tide'"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls must be"),
        ({"include_reasoning": "no"}, "include_reasoning must be"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_request_is_refused_by_name(request_fields, error):
    with pytest.raises(ValueError, match=error):
        prepare(preparer(tool_call_parser="hermes"), **request_fields)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"tool_call_parser": "hermez"}, "tool_call_parser.*hermes"),
        ({"reasoning_parser": "qwen"}, "reasoning_parser.*qwen3"),
        ({"reasoning_parser": "mistral", "reasoning_config": ReasoningConfig()}, "other markers"),
        ({"chat_template": "missing.jinja"}, "a Jinja template, or a file"),
    ],
)
def test_a_bad_argument_is_refused_before_the_model_is_read(arguments, error):
    with pytest.raises(ValueError, match=error):
        LLM("/no/such/model", **arguments)


def test_the_engines_template_may_be_a_file(tmp_path):
    path = tmp_path / "turns.jinja"
    path.write_text(TURNS)
    assert EngineConfig(model="unused", chat_template=path).chat_template == TURNS
    chats = preparer(chat_template=str(path))
    assert prepare(chats, tools=None).prompt == {"prompt": "[user] When is high water?\n"}
    own = {"chat_template": "{{ messages[0].content }}"}
    assert prepare(chats, options=own, tools=None).prompt == {"prompt": "When is high water?"}


def test_without_a_parser_auto_leaves_calls_in_the_content():
    options = {"chat_template": "{{ tools | tojson }}" + TURNS}
    text = '<think>a</think><tool_call>{"name": "clock"}</tool_call>'
    assert read(prepare(preparer(), options=options), text)["content"] == text
    with pytest.raises(ValueError, match="parallel_tool_calls=false needs a tool_call_parser"):
        prepare(preparer(), options=options, parallel_tool_calls=False)
    with pytest.raises(ValueError, match="would drop the argument tools"):
        prepare(preparer())


def test_detection_goes_by_each_requests_template():
    chats = preparer(detect=True)
    options = {"chat_template": "{{ tools | tojson }} Use [TOOL_CALLS]." + TURNS}
    message = read(prepare(chats, options=options), "[TOOL_CALLS]clock[ARGS]{}")
    assert calls_of(message) == [("clock", {})]
    with pytest.raises(ValueError, match=r"needs a tool_call_parser.*'required'"):
        prepare(chats)
    assert prepare(chats, tool_choice="required").forces_call
    assert prepare(chats, tool_choice="none").prompt == prepare(chats, tools=[]).prompt


@pytest.mark.parametrize(
    ("parser", "choice", "call"),
    [
        (None, "required", '[{"name": "tide", "arguments": {"port": "A"}}]'),
        ("pythonic", "auto", "[tide(port='A')]"),
    ],
)
def test_what_a_template_lacks_is_written_as_text(parser, choice, call):
    chat = prepare(preparer(tool_call_parser=parser), HISTORY, tool_choice=choice)
    prompt = chat.prompt["prompt"]
    assert all(json.dumps(each["function"]) in prompt for each in TOOLS)
    assert prompt.endswith(f"water?\n[assistant] {call}\n[tool] At four.\n[assistant]")


def test_results_go_to_the_user_if_a_template_has_no_role_for_them():
    template = TURNS.replace("in messages", "in messages if m.role != 'tool'")
    messages = [*HISTORY, {"role": "user", "content": "So?"}]
    chat = prepare(preparer(), messages, {"chat_template": template}, tool_choice="none")
    assert chat.prompt["prompt"].endswith("]\n[user] The function returned:\nAt four.\nSo?\n")
    assert "clock" not in chat.prompt["prompt"]


def test_a_python_function_is_a_tool():
    def depth(port: str):
        """The depth of a harbour.

        Args:
            port: Its name.
        """

    chat = prepare(preparer(), tools=[depth], tool_choice=named("depth"))
    assert "The depth of a harbour." in chat.prompt["prompt"]


def test_each_tools_references_hold_in_a_forced_calls_schema():
    class Boat(pydantic.BaseModel):
        length: int
        tows: "Boat | None" = None

    class Moor(pydantic.BaseModel):
        boat: Boat

    tools = [
        {"name": "moor", "parameters": Moor.model_json_schema()},
        tool("sell", {"boat": {"$ref": "#/$defs/Boat"}}, **{"$defs": {"Boat": {"type": "string"}}}),
        {"name": "wait"},
        tool("note", {}, additionalProperties=True),
        tool("sail", {}, allOf=[{"properties": {"to": {"type": "string"}}}]),
    ]

    def allows(calls, tool_choice="required", **choices):
        chat = prepare(preparer(), tools=tools, tool_choice=tool_choice, **choices)
        validator = jsonschema.Draft202012Validator(chat.params.structured_outputs.json)
        return validator.is_valid([{"name": name, "arguments": x} for name, x in calls])

    moor = ("moor", {"boat": {"length": 9, "tows": {"length": 3}}})
    sell = ("sell", {"boat": "Marta"})
    assert allows([moor, sell, ("wait", {})]) and allows([sell], named("sell"))
    for calls in [], [("moor", sell[1])], [("sell", moor[1])], [("wait", {"a": 1})]:
        assert not allows(calls)
    assert allows([("note", {"a": 1}), ("sail", {"to": "Hull"})])
    assert not allows([("sell", {"boat": "Marta", "made up": 1})])
    assert not allows([moor, sell], parallel_tool_calls=False)
    assert not allows([moor], named("sell")) and not allows([sell, sell], named("sell"))


@pytest.mark.parametrize(
    ("parser", "options", "thinks"),
    [("qwen3", {}, True), ("qwen3", {"enable_thinking": False}, False), (None, {}, False)],
)
def test_a_model_that_opens_its_own_reasoning_still_thinks_before_a_value(parser, options, thinks):
    template = TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}"
    chats, options = preparer(reasoning_parser=parser), options | {"chat_template": template}
    for fields in {"tool_choice": "required"}, {"params": JSON, "tools": None}:
        chat = prepare(chats, options=options, **fields)
        assert chat.prompt["prompt"].endswith("<think>\n") == chat.opens_reasoning == thinks
    assert not prepare(chats, options=options, tools=None).opens_reasoning
