"""Reducing each prompt's hidden states to one vector, a prefill chunk at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.runtime.runner.step_buffers import StepBuffers


class Reduction:
    """Owns each slot's running result for each pooling mode."""

    def __init__(self, modes: tuple[str, ...], size: int, buffers: StepBuffers) -> None:
        """`size` is that of a token's vector."""
        self._modes = modes
        self._buffers = buffers
        limits = buffers.limits
        self._is_chunked = limits.chunked_prefill
        num_slots = limits.max_num_seqs if self._is_chunked else 0
        device = buffers.hidden.device
        self._accumulators = torch.zeros((len(modes), num_slots, size), device=device).float()
        self._indices = torch.arange(limits.max_num_batched_tokens, device=device).int()

    def __call__(self, hidden: Tensor, num_rows: int, skipped: Tensor | None) -> Tensor:
        """Pool each row's tokens so far, this step's included. The modes' vectors are joined.

        `hidden` is [num_tokens, size]. `skipped` is [num_rows]: so many first tokens of each prompt
        do not count. They must leave at least one.
        """
        pooled = [
            self._pool(hidden, num_rows, skipped, mode, accumulator)
            for mode, accumulator in zip(self._modes, self._accumulators, strict=True)
        ]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1)

    def _pool(
        self, hidden: Tensor, num_rows: int, skipped: Tensor | None, mode: str, accumulator: Tensor
    ) -> Tensor:
        slots, first_tokens, query_lens, context_lens = self._buffers.rows[:num_rows].unbind(1)
        if mode == "lasttoken":
            return hidden[first_tokens + query_lens - 1].float()

        starts = first_tokens
        if skipped is not None:
            # A chunk that is all skipped keeps a token. The next chunk overwrites its result.
            in_chunk = (skipped - context_lens + query_lens).clamp(min=0).minimum(query_lens - 1)
            starts = first_tokens + in_chunk
        if mode == "cls":
            pooled = hidden[starts].float()
        elif skipped is None:
            pooled = self._reduce_segments(hidden, first_tokens, mode)
        else:
            bounds = torch.stack([first_tokens, starts], 1).flatten()
            pooled = self._reduce_segments(hidden, bounds, mode)[1::2]

        if self._is_chunked:
            is_first = context_lens - query_lens <= (0 if skipped is None else skipped)
            pooled = torch.where(
                is_first[:, None], pooled, _merge(accumulator[slots], pooled, mode)
            )
            accumulator[slots] = pooled
        if mode in ("cls", "max"):
            return pooled
        return pooled / _divisor(context_lens, skipped, mode)[:, None]

    def _reduce_segments(self, hidden: Tensor, starts: Tensor, mode: str) -> Tensor:
        """Each segment ends where the next starts. One bag for each makes it a single kernel."""
        weights = None
        if mode == "weightedmean":
            weights = (self._buffers.batch(len(hidden), 1, decode=False).positions + 1).float()
        return F.embedding_bag(
            self._indices[: len(hidden)],
            hidden.float(),
            starts.contiguous(),
            mode="max" if mode == "max" else "sum",
            per_sample_weights=weights,
        )


def _merge(earlier: Tensor, chunk: Tensor, mode: str) -> Tensor:
    if mode == "cls":
        return earlier
    return earlier.maximum(chunk) if mode == "max" else earlier + chunk


def _divisor(lengths: Tensor, skipped: Tensor | None, mode: str) -> Tensor:
    counts = lengths if skipped is None else lengths - skipped
    if mode == "weightedmean":  # a token's weight is its position plus one
        return counts.float() * (2 * lengths - counts + 1) / 2
    return counts.sqrt() if mode == "mean_sqrt_len_tokens" else counts
