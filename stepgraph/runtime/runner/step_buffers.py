"""The fixed-address tensors that steps are built in. A step of any size uses their first lines."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph.kernels import batch as layout
from stepgraph.kernels.batch import Batch, Draws
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.limits import Limits

_FEWEST_LOGIT_ROWS = 256
"""Scoring a prompt takes turns in the logits buffer, and fewer rows would waste the product."""


@dataclass(frozen=True)
class Backend:
    platform: str
    attention: str


class StepBuffers:
    def __init__(
        self,
        limits: Limits,
        block_tables: tuple[Tensor, ...],
        cache: KVCache,
        hidden: Tensor,
        backend: Backend,
        keeps_hidden: bool,
    ) -> None:
        """`hidden` is like one token's. With `keeps_hidden`, decode steps leave theirs here too."""
        self.keeps_hidden, self.limits = keeps_hidden, limits
        self._block_tables, self._cache, self._backend = block_tables, cache, backend
        tokens, rows = limits.max_num_batched_tokens, limits.max_num_seqs
        integers = block_tables[0].new_zeros
        self._target_num_splits = layout.target_num_splits(cache.kv_heads)
        self.tokens, self._positions, self.owners = (integers(tokens) for _ in range(3))
        self.rows = integers((rows, layout.ROW_FIELDS))
        self._decode_work = integers(
            (1 + rows + self._target_num_splits, layout.DECODE_FIELDS + cache.kv_heads)
        )
        self._prefill_work = integers((_prefill_lines(tokens, rows), layout.PREFILL_FIELDS))
        logit_rows = max(limits.max_draws, min(tokens, _FEWEST_LOGIT_ROWS))
        self.draw_slots, self._draw_positions, self.sampled = (
            integers(logit_rows) for _ in range(3)
        )
        self.last_tokens, self.hidden = integers(rows), hidden.new_zeros((tokens, len(hidden)))
        vocab_size = limits.vocab_size if limits.generates else 1
        self.logits = vocabulary_rows(logit_rows, vocab_size, hidden.dtype, hidden.device)

    def clear(self) -> None:
        """Leave a step of nothing but padding."""
        for owners in (self.owners, self.draw_slots):
            owners.fill_(-1)
        work = self._decode_work[0], self._prefill_work[0]
        for tensor in (self._positions, self.rows, self.last_tokens, *work):
            tensor.zero_()

    def batch(self, tokens: int, rows: int, decode: bool) -> Batch:
        return Batch(
            positions=self._positions[:tokens],
            owners=self.owners[:tokens],
            rows=self.rows[:rows],
            block_tables=self._block_tables,
            decode_work=self._decode_work[: 1 + rows + self._target_num_splits],
            prefill_work=self._prefill_work[: 1 if decode else _prefill_lines(tokens, rows)],
            caches=self._cache.tensors,
            platform=self._backend.platform,
            attention_backend=self._backend.attention,
        )

    def draws(self, rows: int, width: int = 1) -> Draws:
        return Draws(self.draw_slots[: rows * width], self._draw_positions[: rows * width], width)


def vocabulary_rows(rows: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[rows, vocab_size] with aligned rows: an odd stride slows products and loads severalfold."""
    padded = -(-vocab_size // 64) * 64
    return torch.empty_strided((rows, vocab_size), (padded, 1), dtype=dtype, device=device)


def _prefill_lines(tokens: int, rows: int) -> int:
    return 1 + tokens // layout.PREFILL_TILE + rows
