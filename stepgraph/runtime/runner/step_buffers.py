"""The fixed-address tensors that hold a step's inputs and outputs, as CUDA graphs require."""

from functools import partial

import torch
from torch import Tensor

from stepgraph.kernels.attention.backend import AttentionBackend
from stepgraph.kernels.batch import ROW_FIELDS, Batch, SampleRows
from stepgraph.kernels.host_math import round_up
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.runner.prefix_buffers import PrefixBuffers
from stepgraph.runtime.runner.state_buffers import StateBuffers

_MIN_LOGITS_ROWS = 256
"""Prompt logprobs pass through the logits buffer in chunks, and smaller ones make a slow GEMM."""


class StepBuffers:
    """Owns the tensors, each sized for the largest step. A smaller step uses their first rows."""

    def __init__(
        self,
        limits: Limits,
        block_tables: tuple[Tensor, ...],
        encoder_lens: Tensor | None,
        cache: KVCache,
        hidden: Tensor,
        platform_name: str,
        attention: AttentionBackend,
        saves_hidden_states: bool,
        states: StateBuffers | None = None,
    ) -> None:
        """`hidden` is an example of one token's hidden state, for its size, dtype and device."""
        self.limits = limits
        self.saves_hidden_states = saves_hidden_states
        """Whether every step leaves its hidden states in `hidden`, for a draft head to read."""
        self.states = states
        self._block_tables = block_tables
        self._encoder_lens = encoder_lens
        self._cache = cache
        self._platform_name = platform_name
        self._attention = attention
        max_tokens = limits.max_num_batched_tokens
        max_rows = limits.max_num_seqs
        int32_zeros = partial(torch.zeros, dtype=torch.int32, device=hidden.device)

        # The model's inputs. `Batch` describes their contents.
        self.tokens = int32_zeros(max_tokens)
        self._positions = int32_zeros(max_tokens)
        self.token_slots = int32_zeros(max_tokens)
        self.rows = int32_zeros((max_rows, ROW_FIELDS))
        self._work_lists = attention.make_work_lists(self.rows, max_tokens, cache.num_kv_heads)
        self.prefixes = PrefixBuffers(limits, hidden.device)

        # For each row of logits: its slot, the position that it predicts, and the sampled token.
        logits_rows = max(limits.max_num_samples, min(max_tokens, _MIN_LOGITS_ROWS))
        self.sample_slots = int32_zeros(logits_rows)
        self._sample_positions = int32_zeros(logits_rows)
        self.sampled = int32_zeros(logits_rows)

        self.last_token_indices = int32_zeros(max_rows)
        """The index of each row's last token: in the step, and after the forward in `hidden`."""
        self.hidden = hidden.new_zeros((max_tokens, len(hidden)))
        vocab_size = limits.vocab_size if limits.generates else 1
        self.logits = empty_vocab_matrix(logits_rows, vocab_size, hidden.dtype, hidden.device)

    def clear(self) -> None:
        """Leave a step of nothing but padding."""
        self.token_slots.fill_(-1)
        self.sample_slots.fill_(-1)
        self._positions.zero_()
        self.rows.zero_()
        self.last_token_indices.zero_()
        self._work_lists.clear()
        self.prefixes.clear()
        if self.states:
            self.states.clear()

    def batch(
        self, num_tokens: int, num_rows: int, decode: bool, shares_prefixes: bool = False
    ) -> Batch:
        """Views for a step of this size. With `decode`, it has no room for prefill work.

        `shares_prefixes` is only for the scheduler's own rows, which the plan refers to.
        """
        work = self.states.work(num_tokens, num_rows, decode) if self.states else None
        return Batch(
            positions=self._positions[:num_tokens],
            owners=self.token_slots[:num_tokens],
            rows=self.rows[:num_rows],
            block_tables=self._block_tables,
            decode_work=self._work_lists.decode_work(num_rows),
            prefill_work=self._work_lists.prefill_work(num_tokens, num_rows, decode),
            caches=self._cache.views,
            platform=self._platform_name,
            attention_backend=self._attention.name,
            prefix_work=self.prefixes.prefix_work(num_rows, shares_prefixes),
            prefix_rows=self.prefixes.prefix_rows(num_rows),
            encoder_lens=self._encoder_lens,
            states=self.states.cache.tensors if self.states else (),
            state_rows=work.rows if work else None,
            state_chunks=work.chunks if work else None,
        )

    def sample_rows(self, num_rows: int, query_len: int = 1) -> SampleRows:
        """Views for sampling `query_len` tokens in each of `num_rows` rows."""
        num_samples = num_rows * query_len
        return SampleRows(
            self.sample_slots[:num_samples], self._sample_positions[:num_samples], query_len
        )


def empty_vocab_matrix(
    num_rows: int, vocab_size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Uninitialized [num_rows, vocab_size] with aligned rows: odd strides slow GEMMs and loads."""
    stride = round_up(vocab_size, 64)
    return torch.empty_strided((num_rows, vocab_size), (stride, 1), dtype=dtype, device=device)
