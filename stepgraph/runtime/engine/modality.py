"""The interface between input processing and a modality, such as images or audio."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stepgraph.runtime.engine.feature import Feature

if TYPE_CHECKING:
    from stepgraph.runtime.engine.prompt import Prompt


class Modality(Feature):
    """A feature that turns a prompt's `multi_modal_data` into token ids and `Request.media`."""

    name: str
    """Its key in `multi_modal_data`."""
    is_optional = False
    """Whether a plain text is a whole prompt."""
    takes_processor_options = False
    """Whether a prompt may have `mm_processor_kwargs`."""
    special_tokens = True
    """Whether the tokenizer may add special tokens to a prompt."""
    chat_template: str | None = None
    """The processor's chat template, which takes a message's content as a list of parts."""
    image_token: str | None = None
    """The text that marks an image's place in a prompt."""

    def unwrap(self, prompt: Mapping[str, Any]) -> Mapping[str, Any]:
        """Convert a form of prompt that only this modality has to the standard form."""
        return prompt

    def start_reading(
        self, prompt: "Prompt", started: dict[int, Any], cleanup: contextlib.ExitStack
    ) -> None:
        """It may replace `prompt.media` with work in other threads, for `attach` to wait for.

        One call's prompts share `started`, for its own use. `cleanup` closes when the call's
        requests are made or refused.
        """

    def attach(self, tokens: np.ndarray, items: list[Any]) -> tuple[np.ndarray, Any]:
        """Return the final token ids and the request's `media`. Bad input is a `ValueError`."""
        raise NotImplementedError
