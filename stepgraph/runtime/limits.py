"""The sizes that an engine's buffers are built for."""

import bisect
from dataclasses import dataclass

STEPS_IN_FLIGHT = 3
_MOST_VERIFIED = 256
"""Tokens of a step with drafts. Past this, arithmetic is what a step costs, and drafts lose."""


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    vocab_size: int
    chunked_prefill: bool = True
    windows: tuple[int, ...] = (0,)
    """For each cache group, how many tokens its layers see. With 0 they see all."""
    verify_query_len: int = 1
    """Of a row that has drafts: its token, and those."""
    lookahead: int = 0
    """What the cache holds for a position depends on so many later tokens too."""
    stages: int = 1
    """Of a pipeline. Each works on a step of its own."""
    num_encoder_tokens: int = 0
    """What an encoder leaves in the cache for each request."""
    generates: bool = True
    keeps_keys: bool = True
    """If not, a sequence takes no blocks, and there is no prefix to find."""

    @property
    def steps_in_flight(self) -> int:
        return max(STEPS_IN_FLIGHT, self.stages)

    @property
    def max_drafting_rows(self) -> int:
        fitting = min(_MOST_VERIFIED, self.max_num_batched_tokens) // self.verify_query_len
        return min(self.max_num_seqs, fitting) if self.verify_query_len > 1 else 0

    @property
    def max_draws(self) -> int:
        return max(self.max_num_seqs, self.max_drafting_rows * self.verify_query_len)

    @property
    def token_table_width(self) -> int:
        """A prompt that is only scored may have one token more than `max_model_len`.

        Adding 16 rather than 1 keeps the rows aligned.
        """
        return self.max_model_len + 16

    @property
    def max_blocks(self) -> int:
        """Of one sequence, in one cache group."""
        return self.blocks_for(self.max_model_len)

    @property
    def cross_attention_blocks(self) -> int:
        return self.blocks_for(self.num_encoder_tokens)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def most_held(self, blocks: int, window: int) -> int:
        """How many of a sequence's `blocks` a group needs at once."""
        if not window:
            return blocks
        reach = (
            window - 1 + self.max_num_batched_tokens + STEPS_IN_FLIGHT * (self.verify_query_len - 1)
        )
        return min(blocks, self.blocks_for(reach) + 1)

    def peak_blocks(self, tokens: int) -> int:
        """The most that a sequence of this length holds in all groups together."""
        own = sum(self.most_held(self.blocks_for(tokens), window) for window in self.windows)
        return own + self.cross_attention_blocks

    def longest_in(self, num_blocks: int) -> int:
        """The longest sequence that a cache of this size can hold."""
        lengths = range(1, self.max_model_len + 1)
        return bisect.bisect_right(lengths, num_blocks, key=self.peak_blocks)
