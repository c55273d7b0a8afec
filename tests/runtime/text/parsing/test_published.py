"""The parsers against published chat templates, transformers' parser and OpenAI's client."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from stepgraph.config import EngineConfig
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.parsing.chats import ChatPreparer
from stepgraph.runtime.text.parsing.tool_formats import TOOL_FORMATS, detect_tool_format
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import tokenizer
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

pytestmark = pytest.mark.slow

VALUES = {"port": "St. Ives, (UK)", "zip": "75001", "days": 2, "metric": True, "hours": [4, 16.5]}
TYPES = {"port": "string", "zip": "string", "days": "integer", "metric": "boolean"}
SCHEMAS = {key: {"type": TYPES.get(key, "array"), "description": "A value."} for key in VALUES}
TIDE = [tool("tide", SCHEMAS, required=["port"])]
CALLS = [("tide", VALUES), ("tide", {"port": "Tromsø"})]
END_OF_TURN = re.compile(
    r"(<\|im_end\|>|<\|eot_id\|>|<｜end▁of▁sentence｜>|</s>|<\|tool_response>)\s*$"
)

FAMILIES = [  # TRL's file, our format, and TRL's description of it for transformers' parser
    ("deepseekv3_v2", "deepseek_v3", "deepseekv3_template"),
    ("deepseekv3_v4", "deepseek_v3", "deepseekv3_template"),
    ("deepseekv3_v5", "deepseek_v31", "deepseekv3_v5_template"),
    ("gemma4", "gemma4", "gemma4_template"),
    ("gemma4_v5", "gemma4", "gemma4_template"),
    ("glm4moe", "glm45", "glm4moe_template"),
    ("glm4_7", "glm45", "glm4moe_template"),
    ("lfm2_2_5", "lfm2", None),
    ("lfm2_2_5_vl_v2", "lfm2", None),
    ("lfm2_v2", "lfm2", None),
    ("llama3_1", "llama3_json", "llama3_template"),
    ("llama3_2", "llama3_json", "llama3_template"),
    ("mistral_medium_3_5", "mistral", None),
    ("nemotron_3_nano", "qwen3_coder", "nemotron_3_template"),
    ("olmo3_instruct", "olmo3", None),
    ("qwen2_5", "hermes", "qwen3_template"),
    ("qwen3", "hermes", "qwen3_template"),
    ("qwen3_thinking_2507", "hermes", "qwen3_template"),
    ("qwen3_5_think", "qwen3_coder", "qwen3_5_template"),
    ("qwen3_coder", "qwen3_coder", "qwen3_5_template"),
]
THINKING = {"nemotron_3_nano", "qwen3", "qwen3_thinking_2507", "qwen3_5_think"}
THINKING |= {"gemma4", "gemma4_v5", "glm4moe", "glm4_7"}


@pytest.fixture(scope="module")
def templates():
    """TRL ships the templates of many models."""
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs trl")
    paths = Path(trl.origin).parent.glob("chat_templates/*.jinja")
    return {x.stem: x.read_text() for x in sorted(paths) if "training" not in x.stem}


def calling(calls, as_text=False):
    functions = [{"name": name, "arguments": json.dumps(x) if as_text else x} for name, x in calls]
    written = [
        {"id": f"call0000{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": written}


@pytest.mark.parametrize(("name", "form", "description"), FAMILIES)
def test_what_a_template_renders_is_read_back(templates, name, form, description):
    source = templates[name]
    assert detect_tool_format(source) is TOOL_FORMATS[form]
    calls = CALLS[:1] if form == "llama3_json" else CALLS  # its template refuses two
    answer = calling(calls, as_text=form.startswith("deepseek"))
    reasoning = "The moon is full." if name in THINKING else None
    if reasoning:
        answer["reasoning_content"] = reasoning

    def render(messages, **options):
        return tokenizer().apply_chat_template(
            messages, TIDE, chat_template=source, tokenize=False, **options
        )

    prompt, whole = render(QUESTION, add_generation_prompt=True), render([*QUESTION, answer])
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt)
    chats = preparer(detect=True, reasoning_parser="gemma4" if form == "gemma4" else "qwen3")
    chat = prepare(chats, options={"chat_template": source}, tools=TIDE)
    message = read(chat, END_OF_TURN.sub("", text))
    assert (calls_of(message), message["content"]) == (calls, None)
    assert message.get("reasoning") == reasoning

    if description:
        from transformers.utils.chat_parsing import parse_response
        from trl import chat_template_utils

        described = getattr(chat_template_utils, description)
        theirs = parse_response(text, described, prefix=prompt, tools=TIDE)
        functions = [call["function"] for call in theirs["tool_calls"]]
        assert [(x["name"], x["arguments"]) for x in functions] == calls_of(message)
        assert (theirs.get("reasoning_content", "").strip() or None) == message.get("reasoning")


def test_no_format_is_detected_where_none_of_ours_fits(templates):
    others = ("deepseekv4_1", "gemma3", "gptoss", "smol")
    names = [name for name in templates if name.startswith(others)]
    assert names and not [name for name in names if detect_tool_format(templates[name])]


@pytest.mark.parametrize("choice", ["none", "required", named("clock")], ids=str)
def test_forced_choices_and_none_work_with_every_template(templates, choice):
    results = [
        {"role": "tool", "tool_call_id": f"call0000{index}", "content": text}
        for index, text in enumerate(["Four.", "Six."])
    ]
    history = [*QUESTION, calling(CALLS, as_text=True), *results]
    failures = {}
    for name, source in templates.items():
        options = {"chat_template": source}
        try:
            chat = prepare(preparer(detect=True), history, options, tool_choice=choice)
        except ValueError as error:
            failures[name] = str(error)
            continue
        prompt = chat.prompt["prompt"]
        missing = [x for x in ("high water", "St. Ives", "Four.", "Six.") if x not in prompt]
        if missing or ("The clock." in prompt) != (choice != "none"):
            failures[name] = missing
    assert not failures


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v10"])
def test_gemma_thinks_before_a_forced_call_only_if_it_is_asked_to(templates, name):
    special = ("<|channel>", "<channel|>", "<|turn>", "<turn|>")
    chats = preparer(special, reasoning_parser="gemma4", chat_template=templates[name])
    assert not prepare(chats, tool_choice="required").opens_reasoning
    chat = prepare(chats, options={"enable_thinking": True}, tool_choice="required")
    assert chat.opens_reasoning and chat.prompt["prompt"].endswith("model\n<|channel>thought\n")


@pytest.mark.network
def test_granites_own_tokenizer_and_template():
    config = EngineConfig(model="ibm-granite/granite-3.1-1b-a400m-instruct")
    granite = Tokenizer.load(config)
    renderer = ChatRenderer(granite, 4096, None, None)
    chat = prepare(ChatPreparer(renderer, granite, config, detect_tool_parser=True))
    text = '<|tool_call|>[{"name": "clock", "arguments": {}}]<|end_of_text|>'
    (ids,) = granite.encode([text], False)
    decoded = granite.decode(ids, skip_special_tokens=chat.params.skip_special_tokens)
    message = read(chat, decoded)
    assert (calls_of(message), message["content"]) == ([("clock", {})], None)


@pytest.mark.parametrize(
    ("choice", "layout"), [("auto", "Wait. <tool_call>{}</tool_call>"), ("required", "{}")]
)
def test_openais_client_sums_the_deltas_to_the_message(choice, layout):
    types = pytest.importorskip("openai.types.chat")
    from openai.lib.streaming.chat import ChatCompletionStreamState

    calls = json.dumps([{"name": name, "arguments": x} for name, x in CALLS], ensure_ascii=False)
    text = layout.format(calls)
    chats = preparer(tool_call_parser="hermes")
    parser = prepare(chats, tools=TOOLS, tool_choice=choice).parser()
    deltas = [parser.feed(text[at : at + 7], False) for at in range(0, len(text), 7)]
    state = ChatCompletionStreamState()
    for delta in {"role": "assistant"}, *deltas, parser.feed("", True):
        chunk = {"id": "a", "object": "chat.completion.chunk", "created": 0, "model": "m"}
        chunk["choices"] = [{"index": 0, "delta": delta}]
        state.handle_chunk(types.ChatCompletionChunk.model_validate(chunk, strict=True))
    theirs = state.current_completion_snapshot.choices[0].message
    ours = types.ChatCompletionMessage.model_validate(parser.message(), strict=True)

    def fields(message):
        calls = [(x.id, x.function.name, x.function.arguments) for x in message.tool_calls]
        return message.content, calls

    assert fields(theirs) == fields(ours)
    assert calls_of(parser.message()) == CALLS
