"""The forms a prompt can take."""

from typing import Any, NotRequired, TypedDict

__all__ = [
    "EmbedsPrompt",
    "ExplicitEncoderDecoderPrompt",
    "PromptType",
    "TextPairPrompt",
    "TextPrompt",
    "TokensPrompt",
]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""
    multi_modal_data: NotRequired[dict[str, Any]]
    """Under "image" or "audio", one item or a list."""
    mm_processor_kwargs: NotRequired[dict[str, Any]]
    """Settings of the image processor for this prompt, on top of the engine's."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Handed back in the output, and not used otherwise."""
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TextPairPrompt(TypedDict):
    """Two texts that a classifier reads together, such as a premise and a hypothesis."""

    prompt: str
    text_pair: str
    cache_salt: NotRequired[str]


class EmbedsPrompt(TypedDict):
    prompt_embeds: Any
    """A tensor [num_tokens, hidden_size], as transformers takes for `inputs_embeds`."""
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: TextPrompt
    decoder_prompt: str | TextPrompt | TokensPrompt | None


PromptType = (
    str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt | ExplicitEncoderDecoderPrompt
)
