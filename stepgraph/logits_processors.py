"""Changing logits with your own code: pass a subclass in `LLM(logits_processors=[...])`."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.sampling_params import SamplingParams

__all__ = ["LogitsProcessor", "NoRepeatNGram", "Rows"]


@dataclass(frozen=True)
class Rows:
    """Which request each row of the logits belongs to. All tensors are on the device."""

    slots: Tensor  # [rows] always a valid index
    active: Tensor  # [rows] False where the logits must be left alone
    lengths: Tensor  # [rows] tokens so far, prompt included
    prompt_lengths: Tensor  # [rows]
    tokens: Tensor  # [slots, max_model_len] by slot, and stale past a row's length


class LogitsProcessor(abc.ABC):
    """Changes the logits before sampling. A subclass owns the settings of its requests.

    A request keeps one slot while it runs, so settings can simply be kept by slot.
    """

    capturable: ClassVar[bool] = False
    """True puts `apply` in the CUDA graph: it may read only tensors, and never wait for one."""

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self.num_slots = num_slots
        self.vocab_size = vocab_size
        self.device = device

    @abc.abstractmethod
    def wanted_by(self, params: SamplingParams) -> bool:
        """Asked on submission; see `params.extra_args`. A `ValueError` refuses the request."""

    @abc.abstractmethod
    def admit(self, slot: int, params: SamplingParams) -> None:
        """A request that wants this has taken `slot`: at first, and again after a preemption."""

    @abc.abstractmethod
    def apply(self, scores: Tensor, rows: Rows) -> None:
        """Change the active rows of `scores`, the float32 logits [rows, vocab_size], in place."""


class NoRepeatNGram(LogitsProcessor):
    """With `extra_args={"no_repeat_ngram_size": n}`, no n tokens occur twice, prompt included."""

    capturable = True
    largest: ClassVar[int] = 16

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        super().__init__(num_slots, vocab_size, device)
        self._sizes = torch.zeros(num_slots, dtype=torch.int32, device=device)

    def wanted_by(self, params: SamplingParams) -> bool:
        return self._size(params) > 0

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._sizes[slot].fill_(self._size(params))

    def apply(self, scores: Tensor, rows: Rows) -> None:
        tokens = rows.tokens[rows.slots]  # [rows, max_model_len]
        size = self._sizes[rows.slots, None]  # [rows, 1]
        length = rows.lengths[:, None]  # [rows, 1]
        position = torch.arange(tokens.shape[1], device=self.device)
        # Ban each token whose n - 1 predecessors equal the row's last n - 1 tokens.
        repeats = rows.active[:, None] & (position >= size - 1) & (position < length)
        for back in range(1, self.largest):
            recent = tokens.gather(1, (length - back).clamp(min=0).long())
            repeats &= (size <= back) | (tokens.roll(back, 1) == recent)
        scores.scatter_add_(1, tokens.long(), torch.where(repeats, -torch.inf, 0.0))

    def _size(self, params: SamplingParams) -> int:
        size = (params.extra_args or {}).get("no_repeat_ngram_size", 0)
        return checks.integer("no_repeat_ngram_size", size, 0, self.largest)
