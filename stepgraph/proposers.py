"""Drafting tokens with your own code: pass a subclass as the `model` of `speculative_config`."""

import abc
from collections.abc import Sequence

import numpy as np

__all__ = ["Proposer"]


class Proposer(abc.ABC):
    """Proposes draft tokens. A rejected draft costs time, and never changes the output."""

    @abc.abstractmethod
    def propose(self, tokens: np.ndarray, most: int) -> Sequence[int]:
        """Up to `most` draft tokens to follow `tokens`, a read-only view of prompt and output."""
