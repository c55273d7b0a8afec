"""How a kind of media enters a request."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepgraph.runtime.engine.feature import Feature


class Modality(Feature):
    name: str
    """Its key in `multi_modal_data`."""
    special_tokens = True
    """Whether the tokenizer may add its own to a prompt."""
    chat_template: str | None = None
    """One that takes a message as a list of parts."""

    def unwrap(self, prompt: Mapping[str, Any]) -> Mapping[str, Any]:
        """From a form of prompt that only this modality has to the usual one."""
        return prompt

    def attach(self, tokens: np.ndarray, given: list[Any]) -> tuple[np.ndarray, Any]:
        """The prompt that will run and the request's `media`, or a `ValueError`."""
        raise NotImplementedError
