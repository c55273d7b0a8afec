"""`thinking_token_budget`: closing a model's thinking once it has gone on for long enough."""

import logging

import torch
from torch import Tensor

from stepgraph.config import ReasoningConfig
from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.packet import SequenceTables
from stepgraph.runtime.requests import Request, Sequence
from stepgraph.runtime.sampling.stage import Stage
from stepgraph.runtime.slot_memory import SlotMemory
from stepgraph.runtime.tokenizer import Tokenizer

logger = logging.getLogger("stepgraph")

_LONGEST_MARKER = 64


class ThinkingBudget(Stage):
    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        tokenizer: Tokenizer | None,
        config: ReasoningConfig | None,
        device: torch.device,
    ) -> None:
        self._platform, self._tables, self._budget = platform, tables, memory.table()
        self._markers = [
            torch.tensor(ids, dtype=torch.int32, device=device)
            for ids in _marker_ids(tokenizer, config)
        ]

    def wanted_by(self, request: Request) -> bool:
        return request.params.thinking_token_budget is not None

    def check(self, request: Request) -> None:
        if self.wanted_by(request) and not self._markers:
            raise ValueError(
                "thinking_token_budget needs LLM(reasoning_config=...) to name the markers, "
                "because the tokenizer has no <think> and </think> tokens"
            )
        if self.wanted_by(request) and request.params.structured_outputs:
            raise ValueError(
                "thinking_token_budget cannot go with structured_outputs, whose grammar holds "
                "from the first token"
            )

    def admit(self, sequence: Sequence) -> None:
        budget = sequence.request.params.thinking_token_budget
        self._budget.set(sequence.slot, -1 if budget is None else budget)

    def apply(self, scores: Tensor, draws: Draws) -> None:
        if self._markers:
            tokens, budget = self._tables.state.tokens, self._budget.data
            self._platform.end_thinking(scores, draws, tokens, budget, *self._markers)


def _marker_ids(tokenizer: Tokenizer | None, config: ReasoningConfig | None) -> list[list[int]]:
    named = config or ReasoningConfig()
    texts = [named.reasoning_start_str, named.reasoning_end_str]
    if tokenizer is None:
        if config:
            raise ValueError("reasoning_config needs a tokenizer, but skip_tokenizer_init is set")
        return []
    if config is None and not set(texts) <= set(tokenizer.added_tokens.values()):
        return []
    markers = tokenizer.encode(texts, add_special_tokens=False)
    if markers[0] == markers[1] or not all(0 < len(ids) <= _LONGEST_MARKER for ids in markers):
        raise ValueError(
            f"reasoning_config needs two different markers of 1 to {_LONGEST_MARKER} tokens"
        )
    if any(len(ids) > 1 for ids in markers):
        logger.warning(
            "reasoning_config has a marker of several tokens, which is recognized only where it is "
            "tokenized as it is alone: not after a space, for instance"
        )
    return markers
