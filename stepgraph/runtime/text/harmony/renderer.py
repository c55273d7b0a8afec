"""Rendering a conversation with OpenAI's harmony library."""

import datetime
import difflib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from stepgraph.config import checks
from stepgraph.runtime.text.harmony import tokens
from stepgraph.runtime.text.harmony.conversation import HarmonyMessage
from stepgraph.runtime.text.harmony.library import load_encoding
from stepgraph.runtime.text.parsing.tools import Tool
from stepgraph.runtime.text.tokenizer import Tokenizer

_OPTIONS = ("model_identity", "reasoning_effort")
_REFUSED_OPTIONS = {"builtin_tools": "describe them in tools", "documents": "put them in a message"}
_PLACEHOLDER = "\0"
_WORD = re.compile(r"[^\W\d_]+|\s+|(?:[^\w\s]|_)+")
_MAX_WORD_CHARACTERS = 4096


class _Part(NamedTuple):
    text: str
    is_token: bool = False


class HarmonyRenderer:
    """Owns the library's encoding. Text that spells a special token stays text in its prompts.

    The library's tokenizer holds the GIL, for a time that is quadratic in a word's length. So the
    library lays out each message around a placeholder, and the checkpoint's tokenizes the text.
    """

    def __init__(self, encoding: Any, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._encoding = encoding
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._ids = {text: token for token, text in tokenizer.added_tokens.items()}

    @classmethod
    def load(cls, tokenizer: Tokenizer, max_model_len: int) -> Self | None:
        """None if the library does not have this tokenizer's vocabulary."""
        encoding = load_encoding(tokenizer)
        return None if encoding is None else cls(encoding, tokenizer, max_model_len)

    def render(
        self, messages: list[HarmonyMessage], tools: list[Tool], options: dict[str, Any]
    ) -> dict[str, Any]:
        """A prompt with its text and its token ids. `options` are those of a chat template."""
        _check_options(options)
        self._check_lengths(messages, tools)
        parts = self._lay_out(messages, tools, options)
        if options.get("continue_final_message"):
            if not messages or messages[-1].channel != "final":
                raise ValueError(
                    "continue_final_message needs a last message of the assistant's, with content "
                    "and without tool calls"
                )
            parts.pop()
        if options["add_generation_prompt"]:
            parts += _Part(tokens.START, is_token=True), _Part("assistant")

        encoded = iter(self._tokenizer.encode_as_text([x.text for x in parts if not x.is_token]))
        token_ids = []
        for part in parts:
            token_ids += [self._ids[part.text]] if part.is_token else next(encoded)
        return {"prompt": "".join(part.text for part in parts), "prompt_token_ids": token_ids}

    def _check_lengths(self, messages: list[HarmonyMessage], tools: list[Tool]) -> None:
        """Before anything is tokenized. The library sees the names and tools as they are."""
        names = [name for each in messages for name in (each.recipient, each.name) if name]
        try:
            json.dumps(tools, allow_nan=False)
            described = checks.text("tools", "0".join(_strings([names, tools])))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"tools is not JSON: {error}") from None
        texts = [described, *(message.text for message in messages)]
        self._tokenizer.check_length("\n".join(texts), self._max_model_len)
        if any(len(word[0]) > _MAX_WORD_CHARACTERS for word in _WORD.finditer(described)):
            raise ValueError(
                f"tools or a tool call's name has a run of over {_MAX_WORD_CHARACTERS} letters, "
                "spaces or symbols"
            )

    def _lay_out(
        self, messages: list[HarmonyMessage], tools: list[Tool], options: dict[str, Any]
    ) -> list[_Part]:
        """Instructions at the start share a developer message with the tools."""
        has_tools = bool(tools)
        identity = options.get("model_identity")
        parts = self._parts(_system_message(options), identity, has_tools)
        instructions = None
        if messages and messages[0].role == "developer":
            instructions = messages[0].text or None
            messages = messages[1:]
        if instructions or tools:
            parts += self._parts(_developer_message(bool(instructions), tools), instructions)
        for message in messages:
            parts += self._parts(_library_message(message), message.text)
        return parts

    def _parts(self, message: Any, text: str | None, has_tools: bool = False) -> list[_Part]:
        """The library's message as special tokens and texts, with `text` for its placeholder."""
        import openai_harmony

        options = openai_harmony.RenderOptions(conversation_has_function_tools=has_tools)
        try:
            token_ids = self._encoding.render(message, options)
        except (openai_harmony.HarmonyError, ValueError) as error:
            raise ValueError(f"tools cannot be written in the harmony format: {error}") from None
        parts = []
        for is_token, run in itertools.groupby(token_ids, self._encoding.is_special_token):
            ids = list(run)
            groups = [[token] for token in ids] if is_token else [ids]
            parts += [_Part(self._encoding.decode_utf8(group), is_token) for group in groups]
        if text is not None:
            body = parts[-2].text  # before the token that ends the message
            parts[-2] = _Part(body.replace(_PLACEHOLDER, text, 1))
        return parts


def _system_message(options: dict[str, Any]) -> Any:
    import openai_harmony as library

    content = library.SystemContent(conversation_start_date=datetime.date.today().isoformat())
    if "reasoning_effort" in options:
        content.reasoning_effort = library.ReasoningEffort[options["reasoning_effort"].upper()]
    if options.get("model_identity") is not None:
        content.model_identity = _PLACEHOLDER
    return library.Message.from_role_and_content(library.Role.SYSTEM, content)


def _developer_message(has_instructions: bool, tools: list[Tool]) -> Any:
    import openai_harmony as library

    content = library.DeveloperContent(instructions=_PLACEHOLDER if has_instructions else None)
    if tools:
        content.with_function_tools(
            [
                library.ToolDescription.new(x.name, x.description, x.parameters or None)
                for x in tools
            ]
        )
    return library.Message.from_role_and_content(library.Role.DEVELOPER, content)


def _library_message(message: HarmonyMessage) -> Any:
    import openai_harmony as library

    if message.role == "developer":
        return _developer_message(has_instructions=True, tools=[])
    is_call = message.role == "assistant" and message.recipient is not None
    return library.Message(
        author=library.Author(role=library.Role(message.role), name=message.name),
        content=[library.TextContent(text=_PLACEHOLDER)],
        channel=message.channel,
        recipient=message.recipient,
        content_type="json" if is_call else None,
    )


def _check_options(options: dict[str, Any]) -> None:
    """As for a template, an option that is not read may suit another model."""
    for name, advice in _REFUSED_OPTIONS.items():
        if options.get(name):
            raise ValueError(f"{name} is not supported in the harmony format; {advice}")
    for name in options.keys() - set(_OPTIONS):
        if near := difflib.get_close_matches(name, _OPTIONS, n=1, cutoff=0.9):
            raise ValueError(f"the harmony format does not read {name!r}, but has {near[0]!r}")
    if options.get("model_identity") is not None:
        checks.text("model_identity", options["model_identity"])


def _strings(value: Any) -> Iterator[str]:
    """All that a JSON value holds, its keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, dict) else value
        for each in members:
            yield from _strings(each)
