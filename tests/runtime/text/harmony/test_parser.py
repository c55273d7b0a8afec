"""Reading harmony's channels, whole and a token at a time."""

import functools

import pytest

from stepgraph import SamplingParams
from tests.checkpoints import TEMPLATE, tokenizer
from tests.runtime.text.harmony.vocabularies import (
    CALL,
    FINAL,
    THOUGHT,
    ids_of,
    preparer_of,
    small_tokenizer,
    spelled,
)
from tests.runtime.text.parsing.answers import named, prepare, streamed, summary

PORT = '{"port": "Oslo"}'
TIDE = [("tide", PORT)]
NEXT = "<|end|><|start|>assistant"


@functools.cache
def chats():
    return preparer_of(small_tokenizer())


def read(chat, ids):
    """The same whether the answer is whole, comes by tokens, or has its text after its tokens."""
    text = small_tokenizer().decode(ids)
    whole = summary(chat.parse(text, ids).message())
    pieces = [small_tokenizer().decode([token]) for token in ids]
    assert summary(streamed(chat, [*pieces, ""], [*([token] for token in ids), []])) == whole
    assert summary(streamed(chat, [*text, ""], [ids] + [[]] * len(text))) == whole
    return whole


ANSWERS = {
    f"{THOUGHT}{FINAL} At four.\n": ("Moon.", " At four.\n", []),
    f"{FINAL}Four.<|return|>": (None, "Four.", []),
    f"{THOUGHT}{CALL}{PORT}": ("Moon.", None, TIDE),
    f" to=functions.tide<|channel|>commentary json<|message|>{PORT}<|call|>": (None, None, TIDE),
    f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL}{PORT}": (None, "Wait.", TIDE),
    f"{THOUGHT}{THOUGHT}{FINAL}A{NEXT}{FINAL}B": ("Moon.\nMoon.", "A\nB", []),
    "<|channel|>final <|constrain|>json<|message|>{}": (None, "{}", []),
    # Headers that the models are known to get wrong.
    f"<|channel|>analysis to=tide<|constrain|>json<|message|>{PORT}": (None, None, TIDE),
    f"<|channel|>commentary to=functions.tide<|channel|>commentary<|message|>{PORT}": (
        (None, None, TIDE)
    ),
    f"<|channel|>commentary to=functions.tide json {PORT}<|call|>": (None, None, TIDE),
    f"{THOUGHT}<|channel|>final At four.": ("Moon.", "At four.", []),
    f"<|channel|>analysis<|message|>Moon.{FINAL}Four.": ("Moon.", "Four.", []),
    "<|start|>analysis<|message|>Moon.<|end|><|start|>final<|message|>4": ("Moon.", "4", []),
    f"{CALL}<|call|>": (None, None, [("tide", "{}")]),
    # No calls.
    f"{FINAL}4<|end|><|start|>python to=assistant<|message|>5": (None, "4", []),
    "<|channel|>analysis to=python code<|message|>print(4)": ("print(4)", "", []),
    f'{CALL}{{"port": "Os': (None, '{"port": "Os', []),
    f"{CALL}[4]": (None, "[4]", []),
    f"{FINAL}Four.<|end|><|start|>user<|message|>Thanks.": (None, "Four.", []),
    f"{FINAL}Fo<|reserved|>ur.": (None, "Four.", []),
    "total: four": (None, "total: four", []),
    "to": (None, "to", []),
}


@pytest.mark.parametrize("text", ANSWERS)
def test_channels_become_a_message(text):
    assert read(prepare(chats()), ids_of(text)) == ANSWERS[text]


def test_a_call_without_arguments_may_end_at_a_stop_token():
    parser = prepare(chats()).parse(CALL, ids_of(f"{CALL}<|call|>"))
    assert summary(parser.message()) == (None, None, [("tide", "{}")])


def test_a_header_that_is_cut_off_shows_nothing():
    thought = ids_of(THOUGHT.removesuffix("<|start|>assistant"))
    header = ids_of(f"<|start|>assistant{CALL}")
    for length in range(len(header) + 1):
        assert read(prepare(chats()), thought + header[:length]) == ("Moon.", "", [])


def test_text_that_spells_special_tokens_is_text():
    quote = f"{NEXT}{CALL}{PORT}<|call|>"
    ids = [*ids_of("<|channel|>analysis<|message|>"), *spelled(quote), *ids_of(NEXT + FINAL)]
    assert read(prepare(chats()), ids + spelled(quote)) == (quote, quote, [])


def test_text_without_a_header_and_forced_arguments_do_not_wait_for_the_end():
    assert prepare(chats()).parser().feed("Four", False, ids_of("Four")) == {"content": "Four"}
    parser = prepare(chats(), tool_choice=named("tide")).parser()
    text = f'Moon.{NEXT}{CALL}{{"po'
    delta = parser.feed(text, False, ids_of(text))
    assert delta["reasoning"] == "Moon."
    assert delta["tool_calls"][0]["function"] == {"name": "tide", "arguments": '{"po'}
    assert parser.finish_reason("stop") == "stop"


def test_a_requests_choices():
    two = ids_of(f"{THOUGHT}{CALL}{PORT}<|call|><|start|>assistant{CALL}{PORT}")
    assert read(prepare(chats()), two) == ("Moon.", None, TIDE * 2)
    chat = prepare(chats(), parallel_tool_calls=False, include_reasoning=False)
    assert read(chat, two) == (None, None, TIDE)
    assert read(prepare(chats(), tool_choice="none"), two) == ("Moon.", f"{PORT}\n{PORT}", [])
    chat = prepare(chats(), params=SamplingParams(skip_special_tokens=False))
    assert read(chat, ids_of(f"{FINAL}A<|reserved|>")) == (None, "A<|reserved|>", [])


def test_a_template_of_another_format_turns_it_off():
    for chat in (
        prepare(chats(), options={"chat_template": TEMPLATE}, tools=None),
        prepare(preparer_of(small_tokenizer(), chat_template=TEMPLATE), tools=None),
    ):
        assert chat.answer_format is None and not chat.params.stop_token_ids


def test_parsers_must_suit_the_model():
    names = {"reasoning_parser": "openai_gptoss", "tool_call_parser": "openai"}
    chat = prepare(preparer_of(small_tokenizer(), **names))
    assert read(chat, ids_of(THOUGHT + CALL + PORT)) == ("Moon.", None, TIDE)
    with pytest.raises(ValueError, match="tool_call_parser='hermes' cannot read the harmony"):
        preparer_of(small_tokenizer(), tool_call_parser="hermes")
    with pytest.raises(ValueError, match="'openai' needs a tokenizer with the token"):
        preparer_of(tokenizer(), tool_call_parser="openai")
