"""Rendering a request's messages, under the server's flags."""

from collections.abc import Mapping
from typing import Any

from stepgraph.protocol.request_fields import RequestFields
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.parsing.chats import ChatPreparer, PreparedChat
from stepgraph.sampling_params import SamplingParams
from stepgraph.server.backend import Backend


class Conversations:
    """Its work takes time, and so belongs in a thread."""

    def __init__(self, backend: Backend) -> None:
        self._settings = backend.settings
        self._renderer_and_preparer: tuple[ChatRenderer, ChatPreparer] | None = None
        client = backend.engine.client
        if tokenizer := client.tokenizer:
            renderer = ChatRenderer.of_engine(tokenizer, client.info, client.config)
            preparer = ChatPreparer(renderer, tokenizer, client.config, detect_tool_parser=True)
            self._renderer_and_preparer = renderer, preparer

    def prepare(
        self, fields: RequestFields, params: SamplingParams, add_special_tokens: bool
    ) -> PreparedChat:
        """Its prompt has token ids."""
        renderer, preparer = self._renderer_for(fields.template_options)
        settings = self._settings
        chat = preparer.prepare(
            fields.messages,
            settings.default_chat_template_kwargs | fields.template_options,
            params,
            content_format=settings.chat_template_content_format,
            tool_choice=fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            include_reasoning=fields.include_reasoning,
        )
        prompt = chat.prompt
        # Tokenizing again would make special tokens of text that a harmony prompt only quotes.
        adds_tokens = add_special_tokens and renderer.tokenizer.encode([""], True)[0]
        if adds_tokens or "prompt_token_ids" not in prompt:
            encoded = renderer.tokenizer.encode([prompt["prompt"]], add_special_tokens)
            prompt["prompt_token_ids"] = encoded[0]
        return chat

    def render(self, messages: Any, options: dict[str, Any]) -> dict[str, Any]:
        """The prompt of a conversation that gets no answer."""
        renderer, _ = self._renderer_for(options)
        settings = self._settings
        options = settings.default_chat_template_kwargs | options
        return renderer.render_one(messages, options, settings.chat_template_content_format)

    def _renderer_for(self, options: Mapping[str, Any]) -> tuple[ChatRenderer, ChatPreparer]:
        if self._renderer_and_preparer is None:
            raise ValueError("messages need a tokenizer, but skip_tokenizer_init is set")
        if "chat_template" in options and not self._settings.trust_request_chat_template:
            raise ValueError("chat_template needs the server's --trust-request-chat-template")
        return self._renderer_and_preparer
