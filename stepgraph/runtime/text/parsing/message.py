"""Parsing one answer, as it is generated, into content, reasoning and tool calls."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepgraph.runtime.text.parsing.auto_calls import AutoCallReader
from stepgraph.runtime.text.parsing.builder import MessageBuilder
from stepgraph.runtime.text.parsing.forced_calls import ForcedCallReader
from stepgraph.runtime.text.parsing.markers import Markers, MarkerSplitter
from stepgraph.runtime.text.parsing.reasoning_formats import ReasoningFormat
from stepgraph.runtime.text.parsing.tool_formats import ToolFormat
from stepgraph.runtime.text.parsing.tools import Tool, ToolChoice


class AnswerFormat(NamedTuple):
    """What to look for in the answers to one request."""

    reasoning: ReasoningFormat | None
    include_reasoning: bool
    choice: ToolChoice
    tools: list[Tool]
    tool_format: ToolFormat | None
    """Set only if the model may choose to call a tool."""
    parallel_tool_calls: bool
    markers: Markers | None
    """Those of both formats, `hidden` among them."""
    hidden: frozenset[str]
    """The special tokens that are in the text only because some of them are markers."""


class MessageParser:
    """Owns one answer. This class takes all of it as content, and its subclasses parse it."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def feed(self, text: str, is_last: bool, token_ids: Sequence[int] = ()) -> dict[str, Any]:
        """The fields of OpenAI's `delta` that the answer's new `text` settles, if any.

        The harmony format needs the new `token_ids` too.
        """
        self._pieces.append(text)
        return {"content": text} if text else {}

    def message(self) -> dict[str, Any]:
        """The sum of the deltas. Its content is None if it has only calls."""
        return {"role": "assistant", "content": "".join(self._pieces)}

    def finish_reason(self, engine_reason: str) -> str:
        return engine_reason


def finish_reason(engine_reason: str, has_calls: bool, choice: ToolChoice) -> str:
    """As in OpenAI's API, a call to the function that the request named is a "stop"."""
    chose_calls = has_calls and choice.mode != "named"
    return "tool_calls" if chose_calls and engine_reason == "stop" else engine_reason


class _Phase(enum.Enum):
    UNDECIDED = enum.auto()
    """There was only whitespace, so reasoning may yet start."""
    REASONING = enum.auto()
    ANSWER = enum.auto()


class FormattedMessageParser(MessageParser):
    """Splits off the reasoning, which can only come first, and finds the calls in the rest."""

    def __init__(self, form: AnswerFormat, prompt_opens_reasoning: bool) -> None:
        self._format = form
        self._splitter = MarkerSplitter(form.markers) if form.markers else None
        self._builder = MessageBuilder(
            form.hidden, form.include_reasoning, form.parallel_tool_calls
        )
        self._calls: AutoCallReader | ForcedCallReader | None = None
        self._call_markers = form.tool_format.markers if form.tool_format else ()
        if form.choice.is_forced:
            self._calls = ForcedCallReader(self._builder)
        elif form.tool_format:
            self._calls = AutoCallReader(form.tool_format, form.tools, self._builder)
        self._reasoning = form.reasoning or ReasoningFormat((), ())
        self._phase = _Phase.UNDECIDED if form.reasoning else _Phase.ANSWER
        if prompt_opens_reasoning:
            self._start_reasoning()

    def feed(self, text: str, is_last: bool, token_ids: Sequence[int] = ()) -> dict[str, Any]:
        pieces = self._splitter.split(text, is_last) if self._splitter else [text]
        for piece in filter(None, pieces):
            if self._phase is _Phase.ANSWER:
                self._read_answer(piece)
            elif self._phase is _Phase.REASONING:
                self._read_reasoning(piece)
            else:
                self._read_start(piece)
        if is_last:
            if self._calls:
                self._calls.finish()
            self._builder.finish()
        return self._builder.take_delta()

    def message(self) -> dict[str, Any]:
        return self._builder.message()

    def finish_reason(self, engine_reason: str) -> str:
        return finish_reason(engine_reason, self._builder.has_calls, self._format.choice)

    def _start_reasoning(self) -> None:
        self._phase = _Phase.REASONING
        self._builder.start_reasoning()

    def _read_start(self, piece: str) -> None:
        if piece in self._reasoning.starts:
            self._start_reasoning()
            return
        if not piece.isspace():
            self._phase = _Phase.ANSWER
        self._read_answer(piece)

    def _read_reasoning(self, piece: str) -> None:
        if piece in self._reasoning.ends:
            self._phase = _Phase.ANSWER
        elif piece not in self._reasoning.starts:  # a model may repeat its prompt's marker
            self._builder.add_reasoning(piece)

    def _read_answer(self, piece: str) -> None:
        is_dropped = piece in self._format.hidden or piece in self._reasoning.ignored
        # In a string argument, "<s>" is far more likely to be HTML than a special token.
        is_argument = self._calls is not None and self._calls.in_string
        if is_dropped and not is_argument and piece not in self._call_markers:
            return
        if self._calls:
            self._calls.read(piece)
        else:
            self._builder.add_content(piece)
