"""The sizes that an engine's buffers are built for."""

import bisect
from dataclasses import dataclass

STEPS_IN_FLIGHT = 3
"""How many steps the host may have launched without having processed their outputs."""
_MAX_VERIFY_TOKENS = 256
"""A larger verify step is compute-bound, so that drafts cost more than they gain."""


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler and the model runner agree on, and those derived from them."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    vocab_size: int
    chunked_prefill: bool = True
    windows: tuple[int, ...] = (0,)
    """Each cache group's sliding window, in tokens. 0 means full attention."""
    verify_query_len: int = 1
    """The query length of a row in a verify step: its last token and its drafts."""
    lookahead: int = 0
    """How many later tokens a position's keys and values depend on. 1 with EAGLE and MTP."""
    stages: int = 1
    """The pipeline-parallel size. Each stage works on a different step."""
    num_encoder_tokens: int = 0
    """The length of each request's cross-attention cache."""
    generates: bool = True
    """False for an engine that pools."""
    keeps_keys: bool = True
    """False for an encoder-only model: its sequences take no blocks, and have no prefix cache."""

    @property
    def steps_in_flight(self) -> int:
        return max(STEPS_IN_FLIGHT, self.stages)

    @property
    def max_drafting_rows(self) -> int:
        """The most rows that a verify step can have."""
        if self.verify_query_len <= 1:
            return 0
        max_tokens = min(_MAX_VERIFY_TOKENS, self.max_num_batched_tokens)
        return min(self.max_num_seqs, max_tokens // self.verify_query_len)

    @property
    def max_draws(self) -> int:
        """The most tokens that one step samples."""
        return max(self.max_num_seqs, self.max_drafting_rows * self.verify_query_len)

    @property
    def token_table_width(self) -> int:
        """A prompt that is only scored may have one token more than `max_model_len`.

        Adding 16 rather than 1 keeps the rows aligned.
        """
        return self.max_model_len + 16

    @property
    def max_blocks(self) -> int:
        """The length of one sequence's block table in one cache group."""
        return self.blocks_for(self.max_model_len)

    @property
    def cross_attention_blocks(self) -> int:
        return self.blocks_for(self.num_encoder_tokens)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def max_blocks_held(self, num_blocks: int, window: int) -> int:
        """How many of a sequence's `num_blocks` a cache group with this window holds at once."""
        if not window:
            return num_blocks
        max_drafts_in_flight = STEPS_IN_FLIGHT * (self.verify_query_len - 1)
        num_tokens = window - 1 + self.max_num_batched_tokens + max_drafts_in_flight
        return min(num_blocks, self.blocks_for(num_tokens) + 1)

    def peak_blocks(self, num_tokens: int) -> int:
        """The most blocks that a sequence of this length holds in all groups together."""
        num_blocks = self.blocks_for(num_tokens)
        self_attention = sum(self.max_blocks_held(num_blocks, window) for window in self.windows)
        return self_attention + self.cross_attention_blocks

    def longest_in(self, num_blocks: int) -> int:
        """The length of the longest sequence that a cache of this size can hold."""
        lengths = range(1, self.max_model_len + 1)
        return bisect.bisect_right(lengths, num_blocks, key=self.peak_blocks)
