"""Preparing a chat: its prompt, its sampling params, and the parser of its answers."""

import copy
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepgraph.config import EngineConfig, checks
from stepgraph.outputs import RequestOutput
from stepgraph.runtime.text.chat.renderer import ChatRenderer, for_each, split_conversations
from stepgraph.runtime.text.chat.templates import built_in_template_name
from stepgraph.runtime.text.harmony.chats import HarmonyChats, HarmonySettings
from stepgraph.runtime.text.harmony.parser import HarmonyFormat, HarmonyParser
from stepgraph.runtime.text.harmony.tokens import uses_harmony
from stepgraph.runtime.text.parsing.forced_schema import calls_schema, tools_to_force
from stepgraph.runtime.text.parsing.instructions import ToolInstructions
from stepgraph.runtime.text.parsing.markers import Markers
from stepgraph.runtime.text.parsing.message import (
    AnswerFormat,
    FormattedMessageParser,
    MessageParser,
)
from stepgraph.runtime.text.parsing.reasoning_formats import (
    ReasoningFormat,
    engine_reasoning_format,
    named_reasoning_format,
)
from stepgraph.runtime.text.parsing.tool_formats import (
    FORCED_FORMAT,
    TOOL_FORMATS,
    ToolFormat,
    detect_tool_format,
    named_tool_format,
)
from stepgraph.runtime.text.parsing.tools import Tool, ToolChoice, read_tool_choice, read_tools
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import SamplingParams, StructuredOutputsParams


def check_parsers(config: EngineConfig) -> None:
    """Refuse unknown parsers. It needs no tokenizer, so it can run before a model loads."""
    named_reasoning_format(config)
    named_tool_format(config)


@dataclass(frozen=True)
class PreparedChat:
    """A chat that is ready for the engine."""

    prompt: dict[str, Any]
    """As `ChatRenderer.render_one` gives it."""
    params: SamplingParams
    """A copy, with the grammar and the special tokens that parsing needs."""
    answer_format: AnswerFormat | HarmonyFormat | None
    """None if all of an answer is content."""
    opens_reasoning: bool = False

    @property
    def forces_call(self) -> bool:
        return self.answer_format is not None and self.answer_format.choice.is_forced

    def parser(self) -> MessageParser:
        """A new one, for one completion."""
        if self.answer_format is None:
            return MessageParser()
        if isinstance(self.answer_format, HarmonyFormat):
            return HarmonyParser(self.answer_format)
        return FormattedMessageParser(self.answer_format, self.opens_reasoning)

    def parse(self, text: str, token_ids: Sequence[int] = ()) -> MessageParser:
        """A parser that has read this whole answer."""
        parser = self.parser()
        parser.feed(text, is_last=True, token_ids=token_ids)
        return parser

    def set_messages(self, output: RequestOutput) -> None:
        if self.params.detokenize:
            for completion in output.outputs:
                completion.message = self.parse(completion.text, completion.token_ids).message()

    def describe_refusal(self, error: ValueError) -> str:
        """The engine's error for this chat. A forced call's schema came from `tools`."""
        if self.forces_call:
            return re.sub(
                r"structured_outputs\.(json|structural_tag)", "tools", str(error), count=1
            )
        return str(error)


class _Settings(NamedTuple):
    """What follows from a request without its conversation."""

    options: dict[str, Any]
    params: SamplingParams
    answer_format: AnswerFormat | None
    instructions: ToolInstructions | None
    """None to refuse tools and calls that the template would drop."""


class ChatPreparer:
    """Prepares an engine's chats. Threads may share it."""

    def __init__(
        self,
        renderer: ChatRenderer,
        tokenizer: Tokenizer,
        config: EngineConfig,
        *,
        detect_tool_parser: bool = False,
    ) -> None:
        """With `detect_tool_parser`, an unset `tool_call_parser` follows from the template."""
        self._renderer = renderer
        self._tokenizer = tokenizer
        self._harmony = HarmonyChats(renderer, config) if uses_harmony(config, tokenizer) else None
        # A built-in template comes with its parsers.
        built_in = built_in_template_name(config.chat_template or tokenizer.wrapped.chat_template)
        self._tool_format = named_tool_format(config) or TOOL_FORMATS.get(built_in or "")
        self._detects = detect_tool_parser
        self._splits_reasoning = config.reasoning_parser is not None or built_in is not None
        self._reasoning = None if self._harmony else engine_reasoning_format(config, tokenizer)
        self._markers = functools.cache(self._compile_markers)

    def prepare(
        self,
        conversation: Any,
        options: dict[str, Any],
        params: SamplingParams,
        *,
        content_format: str = "auto",
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        include_reasoning: bool = True,
    ) -> PreparedChat:
        """`options` are the renderer's, with "tools". The last three are as in OpenAI's API."""
        settings = self._settings(
            options,
            params,
            read_tool_choice(tool_choice),
            checks.flag("parallel_tool_calls", parallel_tool_calls),
            checks.flag("include_reasoning", include_reasoning),
        )
        return self._chat(conversation, settings, content_format)

    def prepare_all(
        self,
        messages: Any,
        options: dict[str, Any],
        params: Any,
        *,
        content_format: str = "auto",
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
    ) -> list[PreparedChat]:
        """For `LLM.chat`: one conversation or a list, with one `SamplingParams` or a list."""
        conversations = split_conversations(messages)
        count = len(conversations)
        choice = read_tool_choice(tool_choice)
        parallel = checks.flag("parallel_tool_calls", parallel_tool_calls)

        def settings_for(params: Any) -> _Settings | HarmonySettings:
            if not isinstance(params, SamplingParams):
                checks.refuse("sampling_params", "a SamplingParams, or a list of them", params)
            return self._settings(options, params, choice, parallel, include_reasoning=True)

        if isinstance(params, str | dict) or not hasattr(params, "__len__"):
            settings = [settings_for(params)] * count  # the engine checks a shared one only once
        elif checks.length("sampling_params", params) == count:
            settings = list(map(settings_for, params))
        else:
            raise ValueError(f"sampling_params has {len(params)} entries for {count} prompts")
        pairs = list(zip(conversations, settings, strict=True))
        return for_each(pairs, lambda pair: self._chat(pair[0], pair[1], content_format))

    def _settings(
        self,
        options: dict[str, Any],
        params: SamplingParams,
        choice: ToolChoice,
        parallel: bool,
        include_reasoning: bool,
    ) -> _Settings | HarmonySettings:
        params = copy.copy(params)
        if choice.mode == "none":
            options = {name: value for name, value in options.items() if name != "tools"}
        if self._harmony and self._harmony.applies_to(options):
            return self._harmony.settings(options, params, choice, parallel, include_reasoning)
        given = [] if options.get("tools") is None else checks.listed("tools", options["tools"])
        model_format = self._tool_format
        if model_format is None and self._detects:
            model_format = detect_tool_format(self._renderer.template_source(options))

        tools: list[Tool] = []
        instructions = None
        if model_format or self._detects or choice.mode != "auto":
            tools = read_tools(given)
            written = FORCED_FORMAT if choice.is_forced else model_format or FORCED_FORMAT
            instructions = ToolInstructions(tools, choice, written)
        tool_format = None
        if choice.is_forced:
            _force_call(params, tools, choice, parallel)
        elif given:
            tool_format = self._auto_format(model_format, params, parallel)

        # A forced call follows any thinking, so that is split off even without a parser.
        splits = self._splits_reasoning or choice.is_forced or not include_reasoning
        reasoning = self._reasoning if splits else None
        if not params.detokenize or not (reasoning or tool_format or choice.is_forced):
            return _Settings(options, params, None, instructions)
        markers, hidden = self._markers(reasoning, tool_format, params.skip_special_tokens)
        if hidden:
            params.skip_special_tokens = False
        answer_format = AnswerFormat(
            reasoning, include_reasoning, choice, tools, tool_format, parallel, markers, hidden
        )
        return _Settings(options, params, answer_format, instructions)

    def _auto_format(
        self, model_format: ToolFormat | None, params: SamplingParams, parallel: bool
    ) -> ToolFormat | None:
        if model_format is None and self._detects:
            raise ValueError(
                "tool_choice 'auto' needs a tool_call_parser, because the chat template shows no "
                f"known format for calls; set one of {', '.join(TOOL_FORMATS)}, or use "
                "tool_choice 'required' or name a function, which work with any model"
            )
        if model_format is None and not parallel:
            raise ValueError("parallel_tool_calls=false needs a tool_call_parser or a forced call")
        return None if _is_only_a_value(params) else model_format

    def _compile_markers(
        self, reasoning: ReasoningFormat | None, tool_format: ToolFormat | None, skips_special: bool
    ) -> tuple[Markers | None, frozenset[str]]:
        """The markers to find, and the special tokens that the parser must skip itself."""
        texts = [text for form in (reasoning, tool_format) if form for text in form.markers]
        hidden: frozenset[str] = frozenset()
        if skips_special and self._tokenizer.special_tokens_in(texts):
            hidden = frozenset(filter(None, self._tokenizer.special_tokens.values()))
        return Markers({*texts, *hidden}) if texts else None, hidden

    def _chat(
        self, conversation: Any, settings: _Settings | HarmonySettings, content_format: str
    ) -> PreparedChat:
        if isinstance(settings, HarmonySettings):
            assert self._harmony, "it made the settings"
            prompt = self._harmony.render(conversation, settings, content_format)
            harmony_format = settings.answer_format if settings.params.detokenize else None
            return PreparedChat(prompt, settings.params, harmony_format)
        options, params, answer_format, instructions = settings
        prompt = self._renderer.render_one(conversation, options, content_format, instructions)
        reasoning = answer_format.reasoning if answer_format else None
        if reasoning is None:
            return PreparedChat(prompt, params, answer_format)
        marker = self._last_marker_of_turn(prompt["prompt"], reasoning)
        if marker is None and _is_only_a_value(params) and self._would_think(options, reasoning):
            marker = reasoning.starts[0]
            self._renderer.append(prompt, f"{marker}\n")  # or the grammar would forbid thinking
        return PreparedChat(prompt, params, answer_format, marker == reasoning.starts[0])

    def _last_marker_of_turn(self, prompt: str, reasoning: ReasoningFormat) -> str | None:
        """As for the engine's `ThinkingMarkers`, any other special token starts a new turn."""
        markers = reasoning.starts[0], reasoning.ends[0]
        position, marker = max((prompt.rfind(marker), marker) for marker in markers)
        if position < 0 or self._tokenizer.special_tokens_in([prompt[position + len(marker) :]]):
            return None
        return marker

    def _would_think(self, options: dict[str, Any], reasoning: ReasoningFormat) -> bool:
        """Whether the template is like Qwen3's, whose model writes the start marker itself."""
        if not self._splits_reasoning or options.get("add_generation_prompt") is False:
            return False
        source = self._renderer.template_source(options)
        has_switch = "enable_thinking" in source and reasoning.starts[0] in source
        switch = options.get("enable_thinking")
        return has_switch and (
            reasoning.thinks_by_default if switch is None else switch is not False
        )


def _force_call(
    params: SamplingParams, tools: list[Tool], choice: ToolChoice, parallel: bool
) -> None:
    allowed = tools_to_force(params, tools, choice)
    schema = calls_schema(allowed, parallel and choice.mode == "required")
    # A model that was not trained on this form may otherwise spend its tokens on whitespace.
    params.structured_outputs = StructuredOutputsParams(json=schema, disable_any_whitespace=True)


def _is_only_a_value(params: SamplingParams) -> bool:
    """Whether a grammar leaves no room for markers. Other kinds may spell them out."""
    grammar = params.structured_outputs
    if not isinstance(grammar, StructuredOutputsParams):  # the engine checks a later assignment
        return False
    return grammar.constraint()[0] in ("json", "json_object", "choice")
