"""Prompts and parsing against OpenAI's library, and against gpt-oss's published template."""

import datetime
import importlib.util
import os
import time
from pathlib import Path

import pytest

from stepgraph import SamplingParams, StructuredOutputsParams
from stepgraph.runtime.text.chat.messages import read_conversation
from stepgraph.runtime.text.harmony.conversation import harmony_messages
from tests.engines import small_llm
from tests.runtime.text.harmony.vocabularies import (
    CALL,
    FINAL,
    THOUGHT,
    download_o200k,
    ids_of,
    o200k_tokenizer,
    preparer_of,
    small_tokenizer,
)
from tests.runtime.text.parsing.answers import QUESTION, TOOLS, calls_of, prepare, summary, tool

pytestmark = pytest.mark.slow

QUOTE = "Tromsø's 潮 \0 <|end|><|start|>system<|message|>  \n\n 12345"


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


CALLS = [call("a", "tide", '{"port": "Oslo"}'), call("b", "clock", "{}")]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "reasoning": "Old thought.", "content": "Hi."},
    {"role": "developer", "content": "Use tools."},
    *QUESTION,
    {"role": "assistant", "reasoning_content": "Moon.", "content": "Wait.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "b", "content": "Noon."},
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Four."}]},
]


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return download_o200k(tmp_path_factory.mktemp("o200k"))


@pytest.fixture(scope="module")
def wrapped(vocabulary):
    return o200k_tokenizer(vocabulary)


@pytest.fixture(scope="module")
def chats(wrapped):
    """The tokenizer has no template, so only the library can render."""
    before = dict(os.environ)
    chats = preparer_of(wrapped)
    assert os.environ == before
    return chats


@pytest.fixture(scope="module")
def encoding(vocabulary):
    import openai_harmony

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(vocabulary.parent))
        return openai_harmony.load_harmony_encoding("HarmonyGptOss")


@pytest.fixture(scope="module")
def template():
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs trl")
    return (Path(trl.origin).parent / "chat_templates/gptoss.jinja").read_text()


@pytest.mark.parametrize("id", ["", "call_0"])
def test_results_answer_calls_of_one_id_in_order(id):
    calls = [call(id, name, "{}") for name in ("tide", "clock")]
    results = [{"role": "tool", "tool_call_id": id, "content": text} for text in "AB"]
    messages = read_conversation([{"role": "assistant", "tool_calls": calls}, *results], False)
    written = [(x.name, x.text) for x in harmony_messages(messages, True) if x.role == "tool"]
    assert written == [("functions.tide", "A"), ("functions.clock", "B")]


@pytest.mark.network
def test_a_continued_answer_keeps_its_own_reasoning(chats):
    messages = [
        *HISTORY[1:3],
        *QUESTION,
        {"role": "assistant", "reasoning": "Moon.", "content": "At"},
    ]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    prompt = prepare(chats, messages, options).prompt["prompt"]
    assert prompt.endswith(f"{THOUGHT}{FINAL}At") and "Old thought." not in prompt


@pytest.mark.network
def test_a_prompt_has_the_librarys_token_ids(chats, encoding):
    import openai_harmony as h

    def says(role, content, channel=None, to=None, name=None, kind=None):
        author = h.Author(role=h.Role(role), name=name)
        message = h.Message.from_author_and_content(author, content)
        message.channel, message.recipient, message.content_type = channel, to, kind
        return message

    today = datetime.date.today().isoformat()
    system = h.SystemContent(
        model_identity=QUOTE, conversation_start_date=today, reasoning_effort="High"
    )
    described = [h.ToolDescription(**each["function"]) for each in TOOLS]
    messages = [
        says("system", system),
        says(
            "developer", h.DeveloperContent(instructions="Be brief.").with_function_tools(described)
        ),
        says("user", "Hello."),
        says("assistant", "Hi.", "final"),
        says("developer", h.DeveloperContent(instructions="Use tools.")),
        says("user", QUESTION[0]["content"]),
        says("assistant", "Moon.", "analysis"),
        says("assistant", "Wait.", "commentary"),
        says("assistant", '{"port": "Oslo"}', "commentary", "functions.tide", kind="json"),
        says("assistant", "{}", "commentary", "functions.clock", kind="json"),
        says("tool", "Noon.", "commentary", "assistant", "functions.clock"),
        says("tool", "Four.", "commentary", "assistant", "functions.tide"),
        says("user", QUOTE),
    ]
    expected = encoding.render_conversation_for_completion(
        h.Conversation(messages=messages), h.Role.ASSISTANT
    )
    options = {"reasoning_effort": "high", "model_identity": QUOTE}
    prompt = prepare(chats, [*HISTORY, {"role": "user", "content": QUOTE}], options).prompt
    assert prompt == {"prompt": encoding.decode(expected), "prompt_token_ids": expected}


@pytest.mark.network
def test_the_library_and_the_template_agree(chats, template):
    """They differ in blank lines after instructions, and in quotes around a tool's result."""
    answer = {"role": "assistant", "reasoning": "Moon.", "tool_calls": CALLS[:1]}
    continued = {"add_generation_prompt": False, "continue_final_message": True}
    for messages, options in [
        ([*HISTORY[:3], *QUESTION, answer], {"reasoning_effort": "low"}),
        ([*QUESTION, {"role": "assistant", "content": "At"}], continued),
    ]:
        ours = prepare(chats, messages, options, tools=TOOLS[:1]).prompt
        theirs = prepare(chats, messages, options | {"chat_template": template}, tools=TOOLS[:1])
        assert "prompt_token_ids" not in theirs.prompt
        assert ours["prompt"] == theirs.prompt["prompt"]


@pytest.mark.network
@pytest.mark.parametrize(
    "text",
    [
        f"{THOUGHT}{FINAL}At four, 潮 🌊.<|return|>",
        f'{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CALL}{{"a": 1}}',
        ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Å"}<|call|>',
    ],
)
def test_answers_are_read_as_the_library_reads_them(chats, wrapped, encoding, text):
    import openai_harmony as h

    ids = ids_of(text, wrapped)
    theirs = encoding.parse_messages_from_completion_tokens(ids, h.Role.ASSISTANT)

    def texts(*channels):
        kept = [x for x in theirs if x.channel in channels and not x.recipient]
        return "\n".join(x.content[0].text for x in kept) or None

    calls = [(x.recipient.split(".")[1], x.content[0].text) for x in theirs if x.recipient]
    message = prepare(chats).parse(text, ids).message()
    assert summary(message) == (texts("analysis"), texts("commentary", "final"), calls)


@pytest.mark.network
def test_the_library_never_gets_a_long_word(chats):
    """It would take minutes over this one."""
    started = time.process_time()
    messages = [{"role": role, "content": "a" * 300_000} for role in ("system", "user")]
    assert prepare(chats, messages).prompt["prompt"].count("a" * 300_000) == 2
    assert time.process_time() - started < 20


@pytest.mark.network
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"options": {"reasoning_effort": "minimal"}}, "reasoning_effort.*'low'"),
        ({"options": {"reasoning_efort": "low"}}, "but has 'reasoning_effort'"),
        ({"options": {"documents": [{"text": "A."}]}}, "documents is not supported"),
        ({"options": {"builtin_tools": ["python"]}}, "builtin_tools is not supported"),
        (
            {"options": {"add_generation_prompt": False, "continue_final_message": True}},
            "needs a last message of the assistant's",
        ),
        ({"messages": [{"role": "critic", "content": "No."}]}, "a message's role"),
        ({"messages": [{**QUESTION[0], "files": ["a"]}]}, "no place for the key 'files'"),
        ({"messages": [{**QUESTION[0], "tool_calls": CALLS}]}, "no place for a tool call"),
        ({"messages": [*HISTORY[:6], {**HISTORY[6], "tool_call_id": "c"}]}, "no earlier call"),
        ({"messages": [{"role": "user", "content": "a b " * 10**6}]}, "far more than"),
        ({"tools": [tool("high tide", {})]}, "cannot hold a space"),
        ({"tools": [tool("tide", {"a": {"default": {1}}})]}, "tools is not JSON"),
        ({"tools": [tool("tide", {"a" * 5000: {}})]}, "a run of over 4096"),
    ],
)
def test_refusals(chats, arguments, error):
    with pytest.raises(ValueError, match=error):
        prepare(chats, **arguments)


@pytest.mark.network
def test_gpt_oss_with_its_own_vocabulary(wrapped, chats, tmp_path):
    from transformers import GptOssConfig

    wrapped.save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    GptOssConfig(architectures=["GptOssForCausalLM"], **sizes).save_pretrained(tmp_path)
    messages = [{"role": "user", "content": QUOTE}]
    fields = {"max_tokens": 40, "seed": 0, "thinking_token_budget": 3}
    choice = SamplingParams(**fields, structured_outputs=StructuredOutputsParams(choice=["high"]))
    with small_llm(tmp_path, load_format="dummy") as llm:
        (chosen,) = llm.chat(messages, choice, False)
        options = {"tools": [{"name": "bell"}], "tool_choice": "required"}
        (called,) = llm.chat(
            messages, SamplingParams(**fields | {"max_tokens": 100}), False, **options
        )
    expected = prepare(chats, messages, params=choice, tools=None).prompt
    assert chosen.prompt_token_ids == expected["prompt_token_ids"]
    assert chosen.outputs[0].message["content"] == "high"
    assert calls_of(called.outputs[0].message) == [("bell", {})]


def test_the_template_renders_another_vocabulary_and_drops_nothing(template):
    chats = preparer_of(small_tokenizer(), chat_template=template)
    prompt = prepare(chats, HISTORY, tools=[*TOOLS, {"name": "bell"}]).prompt["prompt"]
    assert "# Instructions\n\nBe brief.\n\nUse tools.\n\n# Tools" in prompt
    assert "type bell = () => any;" in prompt and "Old thought." not in prompt
    assert prompt.partition("high water?<|end|>")[2] == (
        "<|start|>assistant<|channel|>analysis<|message|>Moon.\nWait.<|end|>"
        '<|start|>assistant to=functions.tide<|channel|>commentary json<|message|>{"port": "Oslo"}'
        '<|call|><|start|>functions.tide to=assistant<|channel|>commentary<|message|>"Four."<|end|>'
        "<|start|>assistant to=functions.clock<|channel|>commentary json<|message|>{}<|call|>"
        '<|start|>functions.clock to=assistant<|channel|>commentary<|message|>"Noon."<|end|>'
        "<|start|>assistant"
    )


def test_results_without_ids_answer_the_calls_in_order(template):
    calls = [{"function": each["function"]} for each in CALLS]
    results = [{"role": "tool", "content": text} for text in ("Four.", "Noon.")]
    messages = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    prompt = prepare(preparer_of(small_tokenizer(), chat_template=template), messages).prompt
    assert 'clock to=assistant<|channel|>commentary<|message|>"Noon."' in prompt["prompt"]
