"""Preparing a chat in the harmony format: its prompt, its grammar and where it stops."""

import re
from typing import Any, NamedTuple

from stepgraph.config import EngineConfig, checks
from stepgraph.runtime.text.chat.renderer import ChatRenderer, checked_variables
from stepgraph.runtime.text.harmony import tokens
from stepgraph.runtime.text.harmony.conversation import harmony_messages, template_messages
from stepgraph.runtime.text.harmony.parser import HarmonyFormat
from stepgraph.runtime.text.harmony.renderer import HarmonyRenderer
from stepgraph.runtime.text.harmony.splitter import SpecialTokens
from stepgraph.runtime.text.parsing.forced_schema import arguments_schema, tools_to_force
from stepgraph.runtime.text.parsing.tools import Tool, ToolChoice, read_tools
from stepgraph.sampling_params import SamplingParams, StructuredOutputsParams

_EFFORTS = ("low", "medium", "high")
_NAME = re.compile(r"[^\s<]+")


class HarmonySettings(NamedTuple):
    """What follows from a request without its conversation."""

    options: dict[str, Any]
    params: SamplingParams
    answer_format: HarmonyFormat


class HarmonyChats:
    """Prepares the chats of an engine whose model uses the format. Threads may share it.

    OpenAI's library renders them, unless a template is given or it lacks the model's vocabulary.
    """

    def __init__(self, renderer: ChatRenderer, config: EngineConfig) -> None:
        self._renderer = renderer
        self._special = SpecialTokens(renderer.tokenizer)
        self._library = None
        if config.chat_template is None and not renderer.takes_images:
            self._library = HarmonyRenderer.load(renderer.tokenizer, renderer.max_model_len)

    def applies_to(self, options: dict[str, Any]) -> bool:
        """A call may bring a template of another format."""
        if options.get("chat_template") is None:
            return True
        return tokens.is_harmony_template(self._renderer.template_source(options))

    def settings(
        self,
        options: dict[str, Any],
        params: SamplingParams,
        choice: ToolChoice,
        parallel: bool,
        include_reasoning: bool,
    ) -> HarmonySettings:
        """This changes `params`."""
        options = dict(options)
        given = options.pop("tools", None)
        tools = [] if given is None else _checked(read_tools(checks.listed("tools", given)))
        if (effort := options.pop("reasoning_effort", None)) is not None:
            options["reasoning_effort"] = checks.choice("reasoning_effort", effort, _EFFORTS)

        starts_turn = options.get("add_generation_prompt") in (None, True)
        open_header = tokens.FINAL_HEADER if options.get("continue_final_message") else None
        if starts_turn and (choice.is_forced or self._constrains_answer(params)):
            open_header = tokens.ANALYSIS_HEADER  # or the grammar would forbid thinking
        if choice.is_forced:
            params.structured_outputs = _call_grammar(tools_to_force(params, tools, choice))
        if not params.ignore_eos:  # early checkpoints do not list CALL as an EOS token
            given_ids = checks.listed("stop_token_ids", params.stop_token_ids or [])
            end_ids = [self._special.ids[token] for token in (tokens.RETURN, tokens.CALL)]
            params.stop_token_ids = given_ids + [x for x in end_ids if x not in given_ids]

        skips = checks.flag("skip_special_tokens", params.skip_special_tokens)
        params.skip_special_tokens = False
        answer_format = HarmonyFormat(
            self._special, skips, include_reasoning, choice, tools, parallel, open_header
        )
        return HarmonySettings(options, params, answer_format)

    def render(
        self, conversation: Any, settings: HarmonySettings, content_format: str
    ) -> dict[str, Any]:
        """As `ChatRenderer.render_one`."""
        renderer = self._renderer
        options = settings.options
        tools = settings.answer_format.tools
        messages = renderer.read(conversation)
        if self._library and options.get("chat_template") is None:
            variables = checked_variables(options, content_format)
            written = harmony_messages(messages, bool(variables["add_generation_prompt"]))
            prompt = self._library.render(written, tools, variables)
        else:
            described = [{"type": "function", "function": tool._asdict()} for tool in tools]
            options = options | {"tools": described or None}
            prompt = renderer.render_messages(template_messages(messages), options, content_format)
        if settings.answer_format.open_header == tokens.ANALYSIS_HEADER:
            renderer.append(prompt, tokens.ANALYSIS_HEADER)
        return prompt

    def _constrains_answer(self, params: SamplingParams) -> bool:
        """Whether it has a grammar for the final channel. One may spell out channels instead."""
        grammar = params.structured_outputs
        if not isinstance(grammar, StructuredOutputsParams):  # the engine checks a later assignment
            return False
        kind, source = grammar.constraint()
        if kind not in ("grammar", "structural_tag"):
            return True
        spellings = tokens.CHANNEL, f"<[{self._special.ids[tokens.CHANNEL]}]>"
        return not any(spelling in str(source) for spelling in spellings)


def _checked(tools: list[Tool]) -> list[Tool]:
    """Each with a description, which both renderers need."""
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            raise ValueError(
                f"tools has the name {tool.name[:100]!r}, but in the harmony format a name cannot "
                "hold a space or '<'"
            )
    return [
        tool._replace(description=checks.text("a description in tools", tool.description or ""))
        for tool in tools
    ]


def _call_grammar(tools: list[Tool]) -> StructuredOutputsParams:
    """A message to one of the functions, with the header that the model writes by itself."""
    tags = [
        {
            "type": "tag",
            "begin": f"{tool.name} {tokens.CONSTRAIN}json{tokens.MESSAGE}",
            "content": {"type": "json_schema", "json_schema": arguments_schema(tool)},
            "end": "",
        }
        for tool in tools
    ]
    start = f"{tokens.ASSISTANT_START}{tokens.CHANNEL}commentary to={tokens.FUNCTIONS}"
    elements = [{"type": "const_string", "value": start}, {"type": "or", "elements": tags}]
    tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": elements}}
    return StructuredOutputsParams(structural_tag=tag)
