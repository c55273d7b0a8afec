"""Messages on their way to a template, against transformers given the form that it reads."""

import copy
import importlib.util
import json
from pathlib import Path

import pytest

from stepgraph.config import EngineConfig
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import BOS, tokenizer
from tests.engines import greedy, run

CHAT = [{"role": "user", "content": "When is the ferry?"}]
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]


def each_message(body):
    return "{% for m in messages %}<{{ m.role }}>" + body + "{% endfor %}"


STRINGS = each_message("{{ m.content }}")
PARTS = each_message("{% for part in m['content'] %}{{ part['text'] }};{% endfor %}")
EITHER = (
    "{% macro show(value) %}{% if value is string %}{{ value }}{% else %}"
    "{% for part in value %}{{ part.text }};{% endfor %}{% endif %}{% endmacro %}"
) + each_message("{{ show(m.content) }}")
ONLY_STRINGS = each_message("{{ m.content if m.content is string else '' }}")
THREE_ROLES = each_message(
    "{% if m.role in ['system', 'user', 'assistant'] %}{{ m.content }}{% endif %}"
)
CALLS = each_message(
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}("
    "{% for name, value in call.function.arguments | items %}{{ name }}={{ value | tojson }}"
    "{% endfor %}){% endfor %}"
)


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(*arguments, content=None):
    calls = [{"type": "function", "function": {"name": "clock", "arguments": x}} for x in arguments]
    return message("assistant", content, tool_calls=calls)


def rendered(llm, messages, template, **options):
    before = copy.deepcopy(messages)
    (output,) = llm.chat(messages, greedy(1), False, chat_template=template, **options)
    assert messages == before
    return output.prompt


def reference(messages, template, **options):
    return tokenizer().apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize(
    ("template", "given", "expected"),
    [
        (PARTS, "tide", parts("tide")),
        (PARTS, parts("tide"), parts("tide")),
        (PARTS, ["tide", {"type": "input_text", "text": "out"}], parts("tide", "out")),
        (EITHER, "tide", parts("tide")),
        (EITHER, parts("tide", "out"), parts("tide", "out")),
        (STRINGS, parts("tide", "out"), "tide\nout"),
        (STRINGS, [{"type": "text", "text": "tide", "image_url": None}], "tide"),
        (ONLY_STRINGS, parts("tide"), "tide"),
        (each_message("{{ m.content[0].text | upper }}"), "tide", parts("tide")),
        (each_message("{{ m.content | tojson }}"), parts("tide"), "tide"),
    ],
    ids=range(10),
)
def test_content_takes_the_form_that_the_template_reads(llm, template, given, expected):
    ours = rendered(llm, [message("user", given)], template)
    assert ours == reference([message("user", expected)], template)
    assert "tide" in ours.lower()


def test_roles_may_differ_in_the_form_of_their_content(llm):
    template = each_message(
        "{% if m.role == 'user' %}{% for part in m.content %}{{ part.text }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    given = [message("system", parts("a", "b")), message("user", "c")]
    expected = [message("system", "a\nb"), message("user", parts("c"))]
    assert rendered(llm, given, template) == reference(expected, template)
    result = [message("user", "c"), message("tool", parts("a", "b"))]
    assert rendered(llm, result, EITHER) == "<user>c;<tool>a\nb"
    assert rendered(llm, result, PARTS) == "<user>c;<tool>a;b;"


def test_the_content_format_may_be_chosen(llm):
    chat = [message("user", parts("a", "b"))]
    assert rendered(llm, chat, EITHER, chat_template_content_format="string") == "<user>a\nb"
    with pytest.raises(ValueError, match="would drop the text"):
        rendered(llm, chat, PARTS, chat_template_content_format="string")


def test_a_developer_message_is_the_system_message(llm):
    rule = message("developer", "Be brief.")
    expected = reference([message("system", "Be brief."), *CHAT], THREE_ROLES)
    assert rendered(llm, [rule, *CHAT], THREE_ROLES) == expected
    merged = reference([message("system", "Be kind.\n\nBe brief."), *CHAT], THREE_ROLES)
    assert rendered(llm, [message("system", "Be kind."), *CHAT, rule], THREE_ROLES) == merged
    knowing = THREE_ROLES.replace("'system'", "'developer'")
    assert rendered(llm, [rule, *CHAT], knowing) == reference([rule, *CHAT], knowing)


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template_under_either_name(llm, given, read):
    template = each_message("{{ m." + read + " }}|{{ m.content }}")
    chat = [*CHAT, message("assistant", "At four.", **{given: "It is tidal."})]
    expected = [*CHAT, message("assistant", "At four.", **{read: "It is tidal."})]
    assert rendered(llm, chat, template) == reference(expected, template)
    assert rendered(llm, chat, STRINGS) == reference(expected, STRINGS)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ('{"hour": 4}', {"hour": 4}),
        ({"at": {"zone": ["é", None]}}, {"at": {"zone": ["é", None]}}),
        *[(x, {}) for x in ("", None, "null", '{"hour": ', "[1, 2]", "4", [1], "[" * 10**5)],
    ],
    ids=range(10),
)
def test_tool_calls_render_whatever_their_arguments_hold(llm, given, expected):
    result = message("tool", "four", tool_call_id="1", name="clock")
    ours = rendered(llm, [*CHAT, calling(given), result], CALLS)
    assert ours == reference([*CHAT, calling(expected, content=""), result], CALLS)


@pytest.mark.parametrize(
    ("printed", "given", "expected"),
    [
        ("{{ x | tojson }}", "[1,2]", [1, 2]),
        ("{{ x | tojson }}", '{"hour": ', '{"hour": '),
        ("{{ x if x is string else x | tojson }}", '{"hour": ', '{"hour": '),
        ("{{ x if x is string else x | tojson }}", 4, 4),
        ("{{ x if x is string or x is mapping }}", "[1,2]", "[1,2]"),
        ("{{ x if x is string or x is mapping }}", ["é"], '["é"]'),
        ("{% for name in x %}{{ name }}={{ x[name] }}{% endfor %}", "four", {}),
    ],
    ids=range(7),
)
def test_arguments_that_are_no_object_are_kept_if_the_template_prints_them(
    llm, caplog, printed, given, expected
):
    template = each_message(
        "{{ m.content }}{% for call in m.tool_calls %}{% set x = call.function.arguments %}"
        "{{ call.function.name }}(" + printed + "){% endfor %}"
    )
    ours = rendered(llm, [*CHAT, calling(given, '{"hour":4}')], template)
    assert ours == reference([*CHAT, calling(expected, {"hour": 4}, content="")], template)
    assert ("no JSON object" in caplog.text) == (expected == {})


def test_a_data_sets_metadata_may_stay_in_its_messages(llm):
    metadata = {"weight": 1, "language": "English", "toxic": False, "header": {"agent": "a"}}
    chat = [message("user", "Hello", **metadata)]
    assert rendered(llm, chat, STRINGS) == reference(chat, STRINGS)
    with pytest.raises(ValueError, match="the key 'function_call'"):
        rendered(llm, [chat[0] | {"function_call": {"name": "clock"}}], STRINGS)


def test_a_template_may_need_arguments_as_text_and_no_content(llm):
    template = each_message(
        "{% if m.content is none %}{% for call in m.tool_calls %}"
        "{{ call.function.name + call.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    expected = reference([*CHAT, calling('{"hour": 4}')], template)
    assert rendered(llm, [*CHAT, calling({"hour": 4})], template) == expected


def test_what_clients_write_for_nothing_is_accepted(llm):
    empty = {"tool_calls": [], "refusal": None, "annotations": [], "function_call": None}
    template = each_message("{{ 'calls' if 'tool_calls' in m else m.content }}")
    chat = [*CHAT, message("assistant", "At four.", **empty), message("assistant", None)]
    expected = [*CHAT, message("assistant", "At four."), message("assistant", "")]
    assert rendered(llm, chat, template, tools=[]) == reference(expected, template)


def test_tools_and_other_keys_reach_a_template_that_reads_them(llm):
    template = "{{ tools | tojson }}" + each_message("{{ m.mood }}{{ m.content }}")
    chat = [message("user", "Hello", mood="calm")]
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    assert rendered(llm, chat, template, **options) == reference(chat, template, tools=TOOLS)
    assert rendered(llm, chat, "{{ messages | tojson }}") == reference(
        chat, "{{ messages|tojson }}"
    )


def test_a_template_may_look_into_the_texts(llm):
    template = each_message("{{ m.content if '?' in m.content else raise_exception('Ask!') }}")
    with pytest.raises(ValueError, match="the chat template failed: Ask!"):
        rendered(llm, [message("user", "No.")], template)
    assert rendered(llm, CHAT, template) == reference(CHAT, template)


@pytest.mark.parametrize(
    ("messages", "template", "options", "error"),
    [
        (CHAT, STRINGS, {"tools": TOOLS}, "drop the argument tools"),
        (CHAT, "{# tools #}{{ messages[0].tools }}" + STRINGS, {"tools": TOOLS}, "argument tools"),
        ([*CHAT, message("tool", "ferry")], THREE_ROLES, {}, "text of .* role 'tool'"),
        ([message("User", "Hello")], THREE_ROLES, {}, "role 'User'"),
        ([CHAT, CHAT * 2], "{{ messages[-1].content }}", {}, "prompt 1: .*drop the text"),
        ([*CHAT, calling("{}")], STRINGS, {}, "drop a tool call"),
        ([calling("{}", "{}")], CALLS.replace("m.tool_calls", "m.tool_calls[:1]"), {}, "tool call"),
        ([message("user", "Hello", images=["a.png"])], STRINGS, {}, "the key 'images'"),
        (CHAT, STRINGS, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}, "documents"),
        (CHAT, "{{ enable_thinking }}", {"chat_template_kwargs": {"enable_thinkng": 0}}, "but has"),
        ([message("user", [{"type": "file"}])], STRINGS, {}, "the type of a part"),
        ([message("user", [{"type": ["text"]}])], STRINGS, {}, "the type of a part"),
        ([message("user", {"text": "Hello"})], STRINGS, {}, "a string or a list of parts"),
        ([{"role": "user", "text": "Hello"}], STRINGS, {}, "with 'content' or 'tool_calls'"),
        ([message("assistant", "", tool_calls=[{"type": "custom"}])], CALLS, {}, "'function'"),
        (["hello"], STRINGS, {}, "a message must be a dict with 'role'"),
        (CHAT, "templates/chatml.jinja", {}, "the text of a Jinja template"),
    ],
    ids=range(17),
)
def test_what_would_be_dropped_or_is_not_understood_is_refused(
    llm, messages, template, options, error
):
    with pytest.raises(ValueError, match=error):
        llm.chat(messages, chat_template=template, **options)


@pytest.mark.slow
def test_published_templates_keep_every_turn():
    """TRL ships the templates of many models."""
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs trl")
    chat = [message("user", "Herons?"), message("assistant", "Crabs."), message("user", "Tar?")]
    paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    assert paths
    renderer = ChatRenderer(Tokenizer(tokenizer()), 4096, None, None)
    for path in paths:
        prompt = renderer.render_one(chat, {"chat_template": path.read_text()})
        assert all(turn["content"] in prompt["prompt"] for turn in chat), path.name
        assert "'text':" not in prompt["prompt"], path.name


def test_a_chat_has_exactly_one_bos(llm):
    one, other = llm.chat([CHAT, CHAT * 2], greedy(2), use_tqdm=False)
    assert one.prompt == "<s>[user] When is the ferry?\n[assistant]"
    assert one.prompt_token_ids.count(BOS) == other.prompt_token_ids.count(BOS) == 1
    assert run(llm, "When", greedy(2))[0].prompt_token_ids.count(BOS) == 1


def test_chat_options_reach_the_template(llm):
    template = "{{ mood }} {{ tools[0].name }} {{ messages[-1].content }}!"
    (output,) = llm.chat(
        CHAT,
        greedy(1),
        use_tqdm=False,
        chat_template=template,
        tools=[{"name": "clock"}],
        chat_template_kwargs={"mood": "calm"},
        add_generation_prompt=False,
        continue_final_message=True,
    )
    assert output.prompt == "calm clock When is the ferry?"


def test_a_text_is_not_taken_for_a_flag(llm):
    with pytest.raises(ValueError, match="add_generation_prompt must be"):
        llm.chat(CHAT, greedy(1), use_tqdm=False, add_generation_prompt="false")


def test_a_tool_calls_arguments_may_be_json_text(llm):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"hour": 4}'}}]}
    template = "{{ messages[0].tool_calls[0].function.arguments.hour }}"
    assert llm.chat([call], greedy(1), False, chat_template=template)[0].prompt == "4"


def test_a_processors_template_serves_a_tokenizer_that_has_none(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'Older' }}"}))
    config = EngineConfig(model=str(tmp_path))
    assert Tokenizer.load(config).wrapped.chat_template == tokenizer().chat_template
    (tmp_path / "chat_template.jinja").unlink()
    assert Tokenizer.load(config).wrapped.chat_template == "{{ 'Older' }}"
