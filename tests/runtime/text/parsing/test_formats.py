"""Answers as each family writes them: whole, in chunks, malformed and cut off."""

import json
import random
import time

import pytest

from stepgraph import SamplingParams
from stepgraph.runtime.text.parsing.reasoning_formats import REASONING_FORMATS
from stepgraph.runtime.text.parsing.tool_formats import TOOL_FORMATS
from stepgraph.runtime.text.parsing.tools import Call
from tests.runtime.text.parsing.answers import (
    calls_of,
    named,
    prepare,
    preparer,
    read,
    streamed,
    summary,
    tool,
)

ARGUMENTS = '{"port": "Tromsø", "days": 2}'
CALLS = [("tide", json.loads(ARGUMENTS)), ("clock", {})]
TIDE = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
CLOCK = '{"name": "clock", "arguments": {}}'
LISTED = f"[{TIDE}, {CLOCK}]"
HERMES = f"<tool_call>\n{TIDE}\n</tool_call>\n<tool_call>\n{CLOCK}\n</tool_call>"
XML = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nTromsø\n</parameter>\n<parameter=days>\n2\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n"
    "</tool_call>"
)
GLM = (
    "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Tromsø</arg_value>\n<arg_key>days"
    "</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>"
)
GEMMA = (
    '<|tool_call>call:tide{days:2,port:<|"|>Tromsø<|"|>}<tool_call|>'
    "<|tool_call>call:clock{}<tool_call|>"
)
PYTHON = "[tide(port='Tromsø', days=2), clock()]"


def deepseek(*bodies):
    calls = "\n".join(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>" for body in bodies)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def dsml(block):
    return (
        f'<｜DSML｜{block}>\n<｜DSML｜invoke name="tide">\n<｜DSML｜parameter name="port" '
        'string="true">Tromsø</｜DSML｜parameter>\n<｜DSML｜parameter name="days" string="false">2'
        '</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name="clock">\n\n'
        f"</｜DSML｜invoke>\n</｜DSML｜{block}>"
    )


ANSWERS = [
    (
        "cohere_command3",
        f'<|START_ACTION|>[\n {{"tool_call_id": "0", "tool_name": "tide", "parameters": {ARGUMENTS}'
        '},\n {"tool_call_id": "1", "tool_name": "clock", "parameters": {}}\n]<|END_ACTION|>',
    ),
    (
        "deepseek_v3",
        deepseek(
            f"function<｜tool▁sep｜>tide\n```json\n{ARGUMENTS}\n```",
            "function<｜tool▁sep｜>clock\n```json\n{}\n```",
        ),
    ),
    ("deepseek_v31", deepseek(f"tide<｜tool▁sep｜>{ARGUMENTS}", "clock<｜tool▁sep｜>{}")),
    ("deepseek_v32", dsml("function_calls")),
    ("deepseek_v4", dsml("tool_calls")),
    ("gemma4", GEMMA),
    ("glm45", GLM),
    ("glm47", GLM.replace("\n", "")),
    ("granite", f"<|tool_call|>{LISTED}"),
    ("granite", f"<tool_call>{LISTED}"),
    ("granite", f" {LISTED}"),
    ("granite4", HERMES),
    ("hermes", HERMES),
    ("lfm2", f"<|tool_call_start|>{PYTHON}<|tool_call_end|>"),
    ("llama3_json", f"{TIDE}; {CLOCK}".replace("arguments", "parameters")),
    ("llama3_json", f"<|python_tag|>{TIDE}\n{CLOCK}"),
    ("mistral", f"[TOOL_CALLS] {LISTED}"),
    ("mistral", f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}"),
    ("mistral", f"[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}"),
    ("nemotron_json", f"<TOOLCALL>{LISTED}</TOOLCALL>"),
    ("olmo3", '<function_calls>tide(port="Tromsø", days=2)\nclock()</function_calls>'),
    ("phi4_mini_json", f"<|tool_call|>{LISTED}<|/tool_call|>"),
    ("phi4_mini_json", f"functools{LISTED}"),
    ("pythonic", PYTHON),
    ("qwen3_coder", XML),
    ("qwen3_xml", XML),
]
each_answer = pytest.mark.parametrize(("name", "text"), ANSWERS, ids=[x for x, _ in ANSWERS])


def chat_of(name, special=(), reasoning_parser=None, **request):
    chats = preparer(special, tool_call_parser=name, reasoning_parser=reasoning_parser)
    return prepare(chats, **request)


def test_every_format_has_an_answer_here():
    assert {name for name, _ in ANSWERS} == TOOL_FORMATS.keys()


@each_answer
def test_calls_are_read_alone_and_after_reasoning(name, text):
    message = read(chat_of(name), text)
    assert (calls_of(message), message["content"]) == (CALLS, None)
    ids = {call["id"] for call in message["tool_calls"]}
    assert [len(x) for x in ids if x.isalnum()] == [9, 9]

    message = read(chat_of(name, reasoning_parser="qwen3"), f"<think>\nHm.\n</think>\n\n{text}")
    assert (message["reasoning"], message["content"], calls_of(message)) == ("Hm.", None, CALLS)
    assert calls_of(read(chat_of(name, parallel_tool_calls=False), text)) == CALLS[:1]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_awkward_arguments_survive_writing_and_reading(name):
    values = {
        "from": 'a "quote", an \' and a \\ in\ntwo lines: }]) 🦀',
        "zip": "75001",
        "ratio": -1.5e-7,
        "nested": {"a": [1, None, True, {"b": "}"}]},
    }
    tools = [tool("send-it.now", {"from": {"type": "string"}, "zip": {"type": "string"}})]
    text = TOOL_FORMATS[name].write([Call("send-it.now", values)])
    assert calls_of(read(chat_of(name, tools=tools), text)) == [("send-it.now", values)]


@pytest.mark.parametrize("name", ["deepseek_v4", "gemma4", "glm45", "qwen3_coder"])
def test_a_value_between_tags_may_spell_a_special_token(name):
    form = TOOL_FORMATS[name]
    values = {"port": "<s>Oslo</s>"}
    chat = chat_of(name, special=form.inner or form.starts)
    assert calls_of(read(chat, form.write([Call("tide", values)]))) == [("tide", values)]


@pytest.mark.parametrize(
    ("name", "text", "end"),
    [("deepseek_v4", dsml("tool_calls"), "</｜DSML｜parameter>"), ("glm45", GLM, "</arg_value>")],
    ids=["dsml", "glm"],
)
def test_a_value_that_is_not_closed_does_not_take_in_the_next(name, text, end):
    message = read(chat_of(name), text.replace(end, "", 1))
    assert "tide" not in dict(calls_of(message)) and "Tromsø" in message["content"]


@each_answer
def test_an_answer_that_is_cut_off_loses_no_text(name, text):
    chat = chat_of(name)
    for end in range(len(text)):
        message = chat.parse(text[:end]).message()
        calls, content = calls_of(message), message["content"] or ""
        assert calls == CALLS[: len(calls)]
        if not calls:
            assert content == text[:end].replace("<｜tool▁calls▁begin｜>", "")
        elif len(calls) == 1 and "clock" in text[:end]:
            assert content.endswith(text[text.index("clock") : end].rstrip())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and </tool_call> around it. "),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": }}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "args": {"port": "Oslo"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"days": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "\\ud800"}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 2000),
        ("gemma4", '<|tool_call>call:tide{port:<|"|>Oslo}<tool_call|>'),
        ("glm45", "Write <tool_call> and </tool_call> around it. "),
        ("llama3_json", '{"name": "Marta", "parameters": {}}'),
        ("llama3_json", f"{TIDE} is what a call looks like."),
        ("granite", "[1, 2] are the boats."),
        ("mistral", "[TOOL_CALLS]two words[ARGS]{}"),
        ("phi4_mini_json", "import functools\nfunctools.cache(f)\n"),
        ("pythonic", "[tide('Oslo')]"),
        ("pythonic", "[tide(port=open('x'))]"),
        ("qwen3_coder", "<tool_call><function=tide><parameter=port>Oslo</function></tool_call>"),
    ],
    ids=lambda x: x[:30],
)
def test_what_is_no_call_is_content(name, text):
    chat = chat_of(name)
    assert read(chat, text) == {"role": "assistant", "content": text}
    assert chat.parse(text).finish_reason("stop") == "stop"


def test_text_around_calls_and_a_malformed_one_among_them():
    text = f"Wait.\n<tool_call>{{oops}}</tool_call>\n<tool_call>{TIDE}</tool_call> Done.\n"
    message = read(chat_of("hermes"), text)
    assert message["content"] == "Wait.\n<tool_call>{oops}</tool_call>\n Done."
    assert calls_of(message) == CALLS[:1]


def test_a_marker_in_a_json_string_is_text():
    port = "<tool_call></tool_call><think><s>"
    call = json.dumps({"name": "tide", "arguments": {"port": port}})
    special = ("<tool_call>", "</tool_call>")
    auto = read(chat_of("hermes", special, "qwen3"), f"<tool_call>{call}</tool_call>")
    chats = preparer(("[THINK]", "[/THINK]"), reasoning_parser="mistral")
    forced = read(prepare(chats, tool_choice="required"), f"[{call}]")
    assert calls_of(auto) == calls_of(forced) == [("tide", {"port": port})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 12\n", " 12\n"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', \"b\"]", ["a", "b"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, '{"a": 1.5}', {"a": 1.5}),
        ({"type": "array"}, r'["http:\/\/a"]', ["http://a"]),
        ({"type": "array"}, r"['\/']", [r"\/"]),
        ({"type": "array"}, r"['\0\a\v\101\U0010ffff']", ["\0\a\v\101\U0010ffff"]),
        ({}, "NaN", "NaN"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({}, "007", "007"),
        ({"type": "integer"}, "007", 7),
        ({"type": ["string", "number"]}, "0.5", 0.5),
    ],
)
def test_the_schema_gives_an_xml_argument_its_type(schema, text, value):
    tools = [tool("f", {"x": schema}, **{"$defs": {"code": {"type": "string"}}})]
    answer = f"<tool_call><function=f><parameter=x>\n{text}\n</parameter></function></tool_call>"
    assert calls_of(read(chat_of("qwen3_coder", tools=tools), answer)) == [("f", {"x": value})]


@pytest.mark.parametrize("name", [x for x in REASONING_FORMATS if x != "openai_gptoss"])
def test_reasoning_is_split_off(name):
    start, end = {
        "cohere_command3": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        "gemma4": ("<|channel>thought", "<channel|>"),
        "granite": ("Here is my thought process:", "Here's my response:"),
        "mistral": ("[THINK]", "[/THINK]"),
    }.get(name, ("<think>", "</think>"))
    chats = preparer(reasoning_parser=name)
    chat = prepare(chats, tools=None)
    text = f"\n{start}\nThe moon.\n{end}\n\nAt four. "
    assert summary(read(chat, text)) == ("The moon.", "At four. ", [])
    assert summary(read(chat, f"{start}The moon")) == ("The moon", "", [])
    assert summary(read(chat, f" Use {start}.")) == (None, f" Use {start}.", [])
    hiding = prepare(chats, tools=None, include_reasoning=False)
    assert read(hiding, text) == {"role": "assistant", "content": "At four. "}


@pytest.mark.parametrize(
    ("ending", "reasoning", "content"),
    [
        ("<think>\n", "Moon.", "Four."),
        ("<think>\n\n</think>\n\n", None, "Moon.</think>Four."),
        ("<think></s>", None, "Moon.</think>Four."),
    ],
)
def test_the_prompt_decides_whether_an_answer_starts_in_reasoning(ending, reasoning, content):
    options = {"chat_template": "{{ messages[0].content }}" + ending}
    chat = prepare(preparer(reasoning_parser="qwen3"), options=options, tools=None)
    assert summary(read(chat, "Moon.</think>Four.")) == (reasoning, content, [])


def test_markers_that_are_special_tokens_are_kept_for_the_parser_alone():
    params = SamplingParams()
    chat = chat_of("mistral", ("[TOOL_CALLS]", "[ARGS]", "[INST]"), params=params)
    assert params.skip_special_tokens and not chat.params.skip_special_tokens
    message = read(chat, "Yes[INST].[TOOL_CALLS]clock[ARGS]{}</s>")
    assert summary(message) == (None, "Yes.", [("clock", "{}")])
    assert chat_of("hermes").params.skip_special_tokens


def test_deltas_come_as_soon_as_they_are_certain():
    parser = chat_of("hermes", reasoning_parser="qwen3").parser()
    assert parser.feed("<think>Moon </th", False) == {"reasoning": "Moon"}
    assert parser.feed("ink>One <", False) == {"content": "One"}
    assert parser.feed(f" two<tool_call>{TIDE}", False) == {"content": " < two"}
    (call,) = parser.feed("</tool_call>", False)["tool_calls"]
    assert (call["index"], call["function"]) == (0, {"name": "tide", "arguments": ARGUMENTS})
    assert [parser.finish_reason(x) for x in ("stop", "length")] == ["tool_calls", "length"]


def test_a_forced_call_streams_its_arguments():
    parser = chat_of(None, tool_choice=named("tide")).parser()
    assert parser.feed('[{"name": "tide", "arguments": ', False) == {}
    (call,) = parser.feed('{"port', False)["tool_calls"]
    assert call["function"] == {"name": "tide", "arguments": '{"port'}
    rest = {"index": 0, "function": {"arguments": '": "}"}'}}
    assert parser.feed('": "}"}}]', True) == {"tool_calls": [rest]}
    assert parser.finish_reason("stop") == "stop"


def test_a_forced_call_that_is_cut_off():
    chat = chat_of(None, tool_choice="required")
    assert summary(read(chat, '[{"name": "ti')) == (None, '[{"name": "ti', [])
    assert summary(read(chat, LISTED[:40])) == (None, None, [("tide", ARGUMENTS[:9])])


@pytest.mark.parametrize(("name", "text"), [*ANSWERS, (None, LISTED)], ids=lambda x: str(x)[:15])
def test_chunks_make_no_difference(name, text):
    """Also to answers that are damaged at random."""
    markers = TOOL_FORMATS[name].markers if name else ()
    choice = "auto" if name else "required"
    chats = [
        chat_of(name, tool_choice=choice),
        chat_of(name, markers, "qwen3", tool_choice=choice),
    ]
    noise = [*markers, *"\"\\{}[]<' \n", "<think>", "</think>", "</s>", "word", text]
    chance = random.Random(text)
    for _ in range(150):
        answer = chance.choice(["", " ", "Well, ", "<think> Hm </think>\n"]) + text
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(answer) + 1)
            answer = answer[:at] + chance.choice(noise) + answer[at + chance.choice([0, 1, 30]) :]
        cuts = sorted(chance.choices(range(len(answer) + 1), k=chance.choice([1, 5, 60])))
        chunks = [answer[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        chat = chance.choice(chats)
        assert summary(streamed(chat, chunks)) == summary(chat.parse(answer).message()), chunks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("hermes", "<think>", "a </thin "),
        ("hermes", "", " \n"),
        ("hermes", "", "<tool_call>{"),
        ("hermes", "", f"<tool_call>{CLOCK}</tool_call>"),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "', '\\"</tool_call>'),
        ("qwen3_coder", "<tool_call><function=tide><parameter=port>", "</parameter>  x"),
        ("qwen3_coder", "<tool_call><function=tide><parameter=port>", "\n "),
        ("deepseek_v4", dsml("tool_calls").partition("Tromsø")[0], "</｜DSML｜param "),
        ("gemma4", "<|tool_call>call:tide{", "a, "),
        ("pythonic", "[tide(port='''", "''\\'"),
        (None, '[{"name": "tide", "arguments": {"port": "', "<think> and on"),
    ],
)
@pytest.mark.parametrize("chunk_length", [4, 10**9])
def test_the_work_is_linear_in_an_answers_length(name, start, repeated, chunk_length):
    chat = chat_of(name, (), "qwen3", tool_choice="auto" if name else "required")

    def cpu_seconds(length):
        text = start + repeated * (length // len(repeated))
        parser = chat.parser()
        began = time.thread_time()
        for at in range(0, len(text), chunk_length):
            parser.feed(text[at : at + chunk_length], False)
        parser.feed("", True)
        return time.thread_time() - began

    # 32 times the text would be 1,024 times the work if that were quadratic.
    assert cpu_seconds(32 * 12_000) < 32 * 5 * cpu_seconds(12_000) + 0.05
