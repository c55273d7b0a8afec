"""The forms a prompt can take."""

from typing import NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Handed back in the output, and not used otherwise."""
    cache_salt: NotRequired[str]


PromptType = str | TextPrompt | TokensPrompt
