"""From conversations to prompt text, through the tokenizer's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepgraph import checks


def render_chats(tokenizer: Any, messages: Any, **template_options: Any) -> list[str]:
    """`messages` is one conversation, or a list of them."""
    prompts_answer = template_options.setdefault("add_generation_prompt", True)
    if prompts_answer and template_options.get("continue_final_message"):
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    if not (template_options.get("chat_template") or tokenizer.chat_template):
        raise ValueError("this tokenizer has no chat template; pass chat_template, or use generate")
    given = checks.listed("messages", messages)
    several = bool(given) and not isinstance(given[0], Mapping | str)
    conversations = [_conversation(x) for x in (given if several else [given])]
    try:
        return [
            tokenizer.apply_chat_template(conversation, tokenize=False, **template_options)
            for conversation in conversations
        ]
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the chat template failed: {error}") from error


def _conversation(messages: Any) -> list[dict[str, Any]]:
    if not checks.listed("a conversation", messages):
        raise ValueError("a conversation is empty")
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            checks.refuse("a message", "a dict with 'role' and 'content'", message)
        if message.get("content") is None and not message.get("tool_calls"):
            checks.refuse("a message", "a dict with 'content' or 'tool_calls'", message)
    return [{**message, "content": _text(message.get("content") or "")} for message in messages]


def _text(content: Any) -> str:
    if isinstance(content, str) or not isinstance(content, Sequence):
        return checks.text("a message's content", content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            checks.refuse("a part of a message", "a dict of type 'text'", part)
    return "\n".join(checks.text("a part's text", part.get("text")) for part in content)
