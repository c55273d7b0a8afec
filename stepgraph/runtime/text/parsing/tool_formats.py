"""The markers and syntax of each family's tool calls, by the name that `tool_call_parser` takes."""

import functools
import re
from typing import NamedTuple

from stepgraph.config import EngineConfig, checks
from stepgraph.runtime.text.harmony import tokens as harmony
from stepgraph.runtime.text.parsing.dsml_syntax import DSML, DsmlCalls
from stepgraph.runtime.text.parsing.gemma_syntax import QUOTE, GemmaCall
from stepgraph.runtime.text.parsing.json_syntax import JsonObjects, MistralCalls, NameThenJson
from stepgraph.runtime.text.parsing.python_syntax import PythonCalls
from stepgraph.runtime.text.parsing.syntax import CallSyntax
from stepgraph.runtime.text.parsing.tools import Call
from stepgraph.runtime.text.parsing.xml_syntax import KeyValueCall, XmlCalls


class ToolFormat(NamedTuple):
    """A call runs from one of `starts` to `end`, to the next start, or to the end of the text."""

    syntax: CallSyntax
    starts: tuple[str, ...] = ()
    end: str = ""
    unmarked_start: str = ""
    """The first character of an answer that may be calls without any marker."""
    inner: tuple[str, ...] = ()
    """Markers that `syntax` reads, and that may be special tokens."""
    ignored: tuple[str, ...] = ()
    """Markers outside calls that are left out of the content."""
    needs_end: bool = False
    """Whether a call that is cut off can look whole, so that only `end` shows it to be."""
    layout: str = "{}"
    """Where `write` puts a body between the markers."""
    in_template: tuple[str, ...] = ()
    """Patterns that are all in a chat template of this format."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.starts, self.end, *self.inner, *self.ignored)))

    def write(self, calls: list[Call]) -> str:
        start = self.starts[0] if self.starts else ""
        bodies = self.syntax.write(calls)
        return "\n".join(start + self.layout.format(body) + self.end for body in bodies)


_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
_DEEPSEEK = ToolFormat(
    NameThenJson(_DEEPSEEK_SEPARATOR),
    starts=("<｜tool▁call▁begin｜>",),
    end="<｜tool▁call▁end｜>",
    inner=(_DEEPSEEK_SEPARATOR,),
    ignored=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    in_template=(_DEEPSEEK_SEPARATOR,),
)
_HERMES = ToolFormat(
    JsonObjects(as_list=False),
    starts=("<tool_call>",),
    end="</tool_call>",
    layout="\n{}\n",
    in_template=("</tool_call>", r'"arguments\\*":'),
)
_QWEN3_CODER = _HERMES._replace(syntax=XmlCalls(), in_template=("</tool_call>", "<function="))
_GLM = ToolFormat(
    KeyValueCall("\n"),
    starts=("<tool_call>",),
    end="</tool_call>",
    inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    needs_end=True,
    in_template=("</tool_call>", "<arg_key>"),
)


def _dsml(block: str) -> ToolFormat:
    return ToolFormat(
        DsmlCalls(),
        starts=(f"<{DSML}{block}>",),
        end=f"</{DSML}{block}>",
        inner=(DSML,),
        layout="\n{}\n",
        in_template=(f"<{DSML}{block}>",),
    )


TOOL_FORMATS = {
    "cohere_command3": ToolFormat(
        JsonObjects(as_list=True, name_key="tool_name", arguments_key="parameters"),
        starts=("<|START_ACTION|>",),
        end="<|END_ACTION|>",
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        in_template=("START_ACTION",),
    ),
    "deepseek_v3": _DEEPSEEK._replace(
        syntax=NameThenJson("\n```json\n", prefix=f"function{_DEEPSEEK_SEPARATOR}", suffix="\n```"),
        in_template=(_DEEPSEEK_SEPARATOR, "```json"),
    ),
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "gemma4": ToolFormat(
        GemmaCall(),
        starts=("<|tool_call>",),
        end="<tool_call|>",
        inner=(QUOTE,),
        in_template=(r"<\|tool_call>call:",),
    ),
    "glm45": _GLM,
    "glm47": _GLM._replace(syntax=KeyValueCall("")),
    "granite": ToolFormat(
        JsonObjects(as_list=True),
        starts=("<|tool_call|>", "<tool_call>"),
        unmarked_start="[",
        in_template=("start_of_role", r"<\|tool_call\|>"),
    ),
    "granite4": _HERMES,
    "hermes": _HERMES,
    "lfm2": ToolFormat(
        PythonCalls(as_list=True),
        starts=("<|tool_call_start|>",),
        end="<|tool_call_end|>",
        in_template=(r"<\|tool_(call|list)_start\|>|List of tools: \[",),
    ),
    "llama3_json": ToolFormat(
        JsonObjects(as_list=False, arguments_key="parameters"),
        starts=("<|python_tag|>",),
        unmarked_start="{",
        in_template=("start_header_id", r'"parameters\\*":'),
    ),
    "mistral": ToolFormat(
        MistralCalls(),
        starts=("[TOOL_CALLS]",),
        inner=("[ARGS]", "[CALL_ID]"),
        in_template=(r"\[TOOL_CALLS\]",),
    ),
    "nemotron_json": ToolFormat(
        JsonObjects(as_list=True),
        starts=("<TOOLCALL>",),
        end="</TOOLCALL>",
        in_template=("<TOOLCALL>",),
    ),
    "olmo3": ToolFormat(
        PythonCalls(as_list=False),
        starts=("<function_calls>",),
        end="</function_calls>",
        in_template=("<function_calls>", "<functions>"),
    ),
    "phi4_mini_json": ToolFormat(
        JsonObjects(as_list=True),
        starts=("<|tool_call|>", "functools"),  # the second is what vLLM's template asks for
        end="<|/tool_call|>",
        in_template=(r"<\|/tool\|>",),
    ),
    "pythonic": ToolFormat(PythonCalls(as_list=True), unmarked_start="["),
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_xml": _QWEN3_CODER,
}
FORCED_FORMAT = ToolFormat(JsonObjects(as_list=True))
"""What a grammar makes any model write, if `tool_choice` forces a call."""


def named_tool_format(config: EngineConfig) -> ToolFormat | None:
    """None for harmony's parser too, since its calls are messages and have no markers."""
    if config.tool_call_parser is None:
        return None
    names = [*TOOL_FORMATS, harmony.TOOL_CALL_PARSER]
    return TOOL_FORMATS.get(checks.choice("tool_call_parser", config.tool_call_parser, names))


@functools.lru_cache(maxsize=16)
def detect_tool_format(template: str) -> ToolFormat | None:
    """The first format whose patterns are all in the source of a chat template."""
    for form in TOOL_FORMATS.values():
        if form.in_template and all(re.search(pattern, template) for pattern in form.in_template):
            return form
    return None
