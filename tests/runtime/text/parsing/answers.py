"""Preparing chats without an engine, and reading their answers as a client does."""

import copy
import functools
import json

from stepgraph import SamplingParams
from stepgraph.config import EngineConfig
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.parsing.chats import ChatPreparer
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import tokenizer


def tool(name, properties, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    function = {"name": name, "description": f"The {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def named(name):
    return {"type": "function", "function": {"name": name}}


QUESTION = [{"role": "user", "content": "When is high water?"}]
TOOLS = [
    tool("tide", {"port": {"type": "string"}, "days": {"type": "integer"}}, required=["port"]),
    tool("clock", {}),
]


@functools.cache
def preparer(special=(), detect=False, **arguments):
    """`special` are more special tokens, and `arguments` those of `LLM`."""
    wrapped = copy.deepcopy(tokenizer())
    wrapped.add_tokens(list(special), special_tokens=True)
    ours = Tokenizer(wrapped)
    config = EngineConfig(model="unused", **arguments)
    renderer = ChatRenderer(ours, 100_000, None, None, config.chat_template)
    return ChatPreparer(renderer, ours, config, detect_tool_parser=detect)


def prepare(chats, messages=QUESTION, options=(), params=None, tools=TOOLS, **choices):
    options = {"tools": tools, **dict(options)}
    return chats.prepare(messages, options, params or SamplingParams(), **choices)


def summary(message):
    """Its reasoning, content and calls, without the random ids."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], function["arguments"]) for function in functions]
    return message.get("reasoning"), message["content"], calls


def calls_of(message):
    return [(name, json.loads(arguments)) for name, arguments in summary(message)[2]]


def streamed(chat, chunks, token_ids=None):
    """The message, once it is seen to be the sum of the deltas. `token_ids` are each chunk's."""
    parser = chat.parser()
    deltas = [
        parser.feed(chunk, index + 1 == len(chunks), token_ids[index] if token_ids else ())
        for index, chunk in enumerate(chunks)
    ]
    total = {"role": "assistant", "content": "".join(x.get("content", "") for x in deltas)}
    if reasoning := "".join(x.get("reasoning", "") for x in deltas):
        total["reasoning"] = reasoning
    for delta in deltas:
        for call in delta.get("tool_calls", ()):
            calls = total.setdefault("tool_calls", [])
            index = call.pop("index")
            if index == len(calls):
                calls.append(call)
            else:
                assert call == {"function": {"arguments": call["function"]["arguments"]}}
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
    if "tool_calls" in total:
        total["content"] = total["content"] or None
    assert total == parser.message()
    return total


def read(chat, text):
    """The message of `text`, which must be the same if it comes a character at a time."""
    message = chat.parse(text).message()
    assert summary(streamed(chat, [*text, ""])) == summary(message)
    return message
