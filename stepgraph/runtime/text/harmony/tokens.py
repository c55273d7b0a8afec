"""Harmony's special tokens, and whether a model uses the format."""

from typing import Any

from stepgraph.config import EngineConfig
from stepgraph.runtime.text.tokenizer import Tokenizer

# A message is START, a role, CHANNEL, a channel's name, MESSAGE, a text and one of the last three.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

ASSISTANT_START = f"{START}assistant"
ANALYSIS_HEADER = f"{CHANNEL}analysis{MESSAGE}"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
FUNCTIONS = "functions."
"""Before a function's name, where it is a message's recipient or its author."""

REASONING_PARSER = "openai_gptoss"
TOOL_CALL_PARSER = "openai"


def names_harmony(config: EngineConfig) -> bool:
    return (
        config.reasoning_parser == REASONING_PARSER or config.tool_call_parser == TOOL_CALL_PARSER
    )


def is_harmony_template(source: Any) -> bool:
    return CHANNEL in str(source)


def uses_harmony(config: EngineConfig, tokenizer: Tokenizer) -> bool:
    """By default it does if the tokenizer has the tokens, and no template has another format."""
    added = set(tokenizer.added_tokens.values())
    missing = [token for token in TOKENS if token not in added]
    if not names_harmony(config):
        template = config.chat_template or tokenizer.wrapped.chat_template
        if missing or (template and not is_harmony_template(template)):
            return False
    for name, own in ("reasoning_parser", REASONING_PARSER), ("tool_call_parser", TOOL_CALL_PARSER):
        given = getattr(config, name)
        if given == own and missing:
            raise ValueError(f"{name}={own!r} needs a tokenizer with the token {missing[0]}")
        if given not in (None, own):
            raise ValueError(
                f"{name}={given!r} cannot read the harmony format; leave it out, or use {own!r}"
            )
    return True
