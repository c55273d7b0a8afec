"""Choosing a chat template, and turning a call's conversations into prompts."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeVar

from stepgraph.config import EngineConfig, checks
from stepgraph.runtime.text.chat.messages import Message, read_conversation
from stepgraph.runtime.text.chat.template import ChatTemplate
from stepgraph.runtime.text.chat.tools_as_text import ToolsAsText, ToolWriter
from stepgraph.runtime.text.tokenizer import Tokenizer

_MAX_TEMPLATES = 16
_NOT_VARIABLES = ("chat_template", "tools")

Item = TypeVar("Item")
Result = TypeVar("Result")


class ChatModelInfo(Protocol):
    """The part of `EngineInfo` that a renderer needs."""

    @property
    def max_model_len(self) -> int: ...

    @property
    def chat_template(self) -> str | None: ...

    @property
    def image_token(self) -> str | None: ...


class ChatRenderer:
    """Renders an engine's chats. Owns the templates that were used, each with its options."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_model_len: int,
        processor_template: str | Mapping[str, str] | None,
        image_token: str | None,
        default_template: str | None = None,
    ) -> None:
        """A vision-language model has an `image_token`, and its processor may have a template.

        `default_template` goes before the checkpoint's, and a call's own before that.
        """
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self._processor_template = processor_template
        self._image_token = image_token
        self.takes_images = image_token is not None
        self._default_template = default_template
        self._templates: dict[tuple[str, str, str], tuple[ChatTemplate, ToolsAsText]] = {}

    @classmethod
    def of_engine(cls, tokenizer: Tokenizer, info: ChatModelInfo, config: EngineConfig) -> Self:
        return cls(
            tokenizer,
            info.max_model_len,
            info.chat_template,
            info.image_token,
            config.chat_template,
        )

    def render_one(
        self,
        conversation: Any,
        options: dict[str, Any],
        content_format: str = "auto",
        tool_writer: ToolWriter | None = None,
    ) -> dict[str, Any]:
        """One conversation as a prompt that `tokenize` will not refuse.

        With `tool_writer`, tools and calls that the template would drop become text.
        """
        return self.render_messages(self.read(conversation), options, content_format, tool_writer)

    def read(self, conversation: Any) -> list[Message]:
        return read_conversation(checks.listed("messages", conversation), self.takes_images)

    def render_messages(
        self,
        messages: list[Message],
        options: dict[str, Any],
        content_format: str,
        tool_writer: ToolWriter | None = None,
    ) -> dict[str, Any]:
        """`render_one`, for a conversation that was `read`."""
        source = self.template_source(options)
        tools = _tools(options)
        variables = checked_variables(options, content_format)
        template, tools_as_text = self._template(source, variables, content_format)
        if tool_writer:
            messages, tools = tools_as_text.rewrite(messages, tools, tool_writer)
        text, images = template.render(messages, tools)
        self.tokenizer.check_length(checks.text("the prompt", text), self.max_model_len)

        prompt: dict[str, Any] = {"prompt": text}
        if images:
            prompt["multi_modal_data"] = {"image": images}
        # A template writes BOS if the model wants one, but a processor's may leave that out.
        bos = self.tokenizer.wrapped.bos_token if self.takes_images else None
        if bos and not text.startswith(bos):
            (prompt["prompt_token_ids"],) = self.tokenizer.encode([text], add_special_tokens=True)
        return prompt

    def render_text(self, messages: list[Message], options: dict[str, Any]) -> str:
        """For messages of one text each, with any roles. The result may have any length."""
        variables = checked_variables(options, "string")
        template, _ = self._template(self.template_source(options), variables, "string")
        text, _ = template.render(messages, _tools(options))
        return checks.text("the prompt", text)

    def append(self, prompt: dict[str, Any], text: str) -> None:
        """Start the answer to a prompt of `render_one` with `text`."""
        prompt["prompt"] += text
        if "prompt_token_ids" in prompt:
            prompt["prompt_token_ids"] += self.tokenizer.encode([text], False)[0]

    def tokenize(self, prompts: list[dict[str, Any]]) -> None:
        """Add token ids to prompts of `render_one`, which can then join prompts of any kind."""
        if pending := [prompt for prompt in prompts if "prompt_token_ids" not in prompt]:
            encoded = self.tokenizer.encode([x["prompt"] for x in pending], False)
            for prompt, token_ids in zip(pending, encoded, strict=True):
                prompt["prompt_token_ids"] = token_ids

    def template_source(self, options: Mapping[str, Any]) -> str:
        """As in vLLM, the processor's template goes before the tokenizer's, except for tools."""
        tokenizer = self.tokenizer.wrapped
        tools = _tools(options)
        given = options.get("chat_template")
        if given is not None:
            source = tokenizer.get_chat_template(checks.text("chat_template", given), tools)
            if "{" not in source:
                checks.refuse("chat_template", "the text of a Jinja template", given)
            return source
        if self._default_template:
            return self._default_template
        source = self._processor_template
        if isinstance(source, Mapping):
            source = source.get("default")
        if source and not (tools and tokenizer.chat_template):
            return source
        if not tokenizer.chat_template:
            raise ValueError(
                "this tokenizer has no chat template; pass chat_template, or use generate"
            )
        return tokenizer.get_chat_template(None, tools)

    def _template(
        self, source: str, options: dict[str, Any], content_format: str
    ) -> tuple[ChatTemplate, ToolsAsText]:
        def build() -> tuple[ChatTemplate, ToolsAsText]:
            built = ChatTemplate(self.tokenizer, source, options, content_format, self._image_token)
            return built, ToolsAsText(built)

        if not all(isinstance(value, str | int | float | None) for value in options.values()):
            return build()  # the caller may change such a value before the next call
        key = (source, repr(options), content_format)
        template = self._templates.get(key)
        if template is None:
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            template = build()
            self._templates[key] = template
        return template


def checked_variables(options: Mapping[str, Any], content_format: str) -> dict[str, Any]:
    """Those of a call's options that a template gets as variables."""
    checks.choice("chat_template_content_format", content_format, ["auto", "string", "openai"])
    variables = {name: x for name, x in options.items() if name not in _NOT_VARIABLES}
    for name in variables:
        checks.text("a name in chat_template_kwargs", name)
    for name in ("add_generation_prompt", "continue_final_message"):
        if variables.get(name) is not None:  # a template would take "false" for true
            checks.flag(name, variables[name])
    if variables.get("add_generation_prompt") is None:
        variables["add_generation_prompt"] = True
    if variables["add_generation_prompt"] and variables.get("continue_final_message"):
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    return variables


def split_conversations(messages: Any) -> list[Any]:
    """`messages` is one conversation or a list of them."""
    given = checks.listed("messages", messages)
    is_batch = bool(given) and not isinstance(given[0], Mapping | str)
    return given if is_batch else [given]


def for_each(items: list[Item], function: Callable[[Item], Result]) -> list[Result]:
    """Map a call's prompts. If there are several, an error says which one is at fault."""
    results = []
    for number, item in enumerate(items):
        try:
            results.append(function(item))
        except ValueError as error:
            if len(items) == 1:
                raise
            raise ValueError(f"prompt {number}: {error}") from error
    return results


def _tools(options: Mapping[str, Any]) -> list[Any] | None:
    tools = options.get("tools")
    return None if tools is None else checks.listed("tools", tools)
