"""Choosing a chat template, and turning a call's conversations into prompts."""

from collections.abc import Mapping
from typing import Any

from stepgraph.config import checks
from stepgraph.runtime.text.chat.messages import read_conversation
from stepgraph.runtime.text.chat.template import ChatTemplate
from stepgraph.runtime.text.tokenizer import Tokenizer

_MAX_TEMPLATES = 16


class ChatRenderer:
    """Renders an engine's chats. Owns the templates that were used, each with its options."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_model_len: int,
        processor_template: str | Mapping[str, str] | None,
        image_token: str | None,
    ) -> None:
        """A vision-language model has an `image_token`, and its processor may have a template."""
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._processor_template = processor_template
        self._image_token = image_token
        self._templates: dict[tuple[str, str, str], ChatTemplate] = {}

    def render(
        self, messages: Any, options: dict[str, Any], content_format: str = "auto"
    ) -> list[dict[str, Any]]:
        """`messages` is one conversation or a list of them. `options` go to the template.

        A prompt without token ids must be tokenized without special tokens.
        """
        options = dict(options)
        tools = options.pop("tools", None)
        if tools is not None:
            tools = checks.listed("tools", tools)
        source = self._source(options.pop("chat_template", None), tools)
        template = self._template(source, options, content_format)

        given = checks.listed("messages", messages)
        is_batch = bool(given) and not isinstance(given[0], Mapping | str)
        conversations = given if is_batch else [given]
        prompts = []
        for number, conversation in enumerate(conversations):
            try:
                prompts.append(self._prompt(template, conversation, tools))
            except ValueError as error:
                if len(conversations) == 1:
                    raise
                raise ValueError(f"prompt {number}: {error}") from error
        return prompts

    def render_one(
        self, conversation: Any, options: dict[str, Any], content_format: str = "auto"
    ) -> dict[str, Any]:
        """One conversation as a prompt that `tokenize` will not refuse."""
        (prompt,) = self.render([checks.listed("messages", conversation)], options, content_format)
        if "prompt_token_ids" not in prompt:
            self._check_text(prompt["prompt"])
        return prompt

    def tokenize(self, prompts: list[dict[str, Any]]) -> None:
        """Add token ids to prompts of `render_one`, which can then join prompts of any kind."""
        if pending := [prompt for prompt in prompts if "prompt_token_ids" not in prompt]:
            encoded = self._tokenizer.encode([x["prompt"] for x in pending], False)
            for prompt, token_ids in zip(pending, encoded, strict=True):
                prompt["prompt_token_ids"] = token_ids

    def _prompt(
        self, template: ChatTemplate, conversation: Any, tools: list[Any] | None
    ) -> dict[str, Any]:
        takes_images = self._image_token is not None
        text, images = template.render(read_conversation(conversation, takes_images), tools)
        prompt: dict[str, Any] = {"prompt": text}
        if images:
            prompt["multi_modal_data"] = {"image": images}
        # A template writes BOS if the model wants one, but a processor's may leave that out.
        if takes_images and not text.startswith(self._tokenizer.wrapped.bos_token or "\0"):
            self._check_text(text)
            (prompt["prompt_token_ids"],) = self._tokenizer.encode([text], add_special_tokens=True)
        return prompt

    def _check_text(self, text: str) -> None:
        self._tokenizer.check_length(checks.text("the prompt", text), self._max_model_len)

    def _source(self, given: Any, tools: list[Any] | None) -> str:
        """As in vLLM, the processor's template goes before the tokenizer's, except for tools."""
        tokenizer = self._tokenizer.wrapped
        if given is not None:
            source = tokenizer.get_chat_template(checks.text("chat_template", given), tools)
            if "{" not in source:
                checks.refuse("chat_template", "the text of a Jinja template", given)
            return source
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

    def _template(self, source: str, options: dict[str, Any], content_format: str) -> ChatTemplate:
        checks.choice("chat_template_content_format", content_format, ["auto", "string", "openai"])
        for name in options:
            checks.text("a name in chat_template_kwargs", name)
        if options.get("add_generation_prompt") is None:
            options["add_generation_prompt"] = True
        if options["add_generation_prompt"] and options.get("continue_final_message"):
            raise ValueError("continue_final_message needs add_generation_prompt=False")

        def build() -> ChatTemplate:
            return ChatTemplate(self._tokenizer, source, options, content_format, self._image_token)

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
