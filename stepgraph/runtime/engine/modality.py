"""The interface between input processing and a modality, such as images or audio."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepgraph.runtime.engine.feature import Feature


class Modality(Feature):
    """A feature that turns a prompt's `multi_modal_data` into token ids and `Request.media`."""

    name: str
    """Its key in `multi_modal_data`."""
    special_tokens = True
    """Whether the tokenizer may add special tokens to a prompt."""
    chat_template: str | None = None
    """The processor's chat template, which takes a message's content as a list of parts."""
    image_token: str | None = None
    """The text that marks an image's place in a prompt."""

    def unwrap(self, prompt: Mapping[str, Any]) -> Mapping[str, Any]:
        """Convert a form of prompt that only this modality has to the standard form."""
        return prompt

    def attach(self, tokens: np.ndarray, items: list[Any]) -> tuple[np.ndarray, Any]:
        """Return the final token ids and the request's `media`. Bad input is a `ValueError`."""
        raise NotImplementedError
