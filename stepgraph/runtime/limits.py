"""The sizes that an engine's buffers are built for."""

from dataclasses import dataclass

from stepgraph.kernels.host_math import cdiv, round_up

STEPS_IN_FLIGHT = 3
"""How many steps the host may have launched without having processed their outputs."""
_MAX_VERIFY_TOKENS = 256
"""A larger verify step is compute-bound, so that drafts cost more than they gain."""
_ROW_ALIGNMENT = 16
"""Triton compiles a kernel again for a table whose width is no multiple of this."""


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler and the model runner agree on, and those derived from them."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    vocab_size: int
    chunked_prefill: bool = True
    verify_query_len: int = 1
    """The query length of a row in a verify step: its last token and its drafts."""
    parallel_drafting: bool = False
    """Whether one forward pass of a drafter gives all of a step's drafts."""
    num_pipeline_stages: int = 1
    """The pipeline-parallel size. Each stage works on a different step."""
    generates: bool = True
    """False for an engine that pools."""

    @property
    def max_steps_in_flight(self) -> int:
        """What the rings of pinned buffers have room for."""
        return max(STEPS_IN_FLIGHT, self.num_pipeline_stages)

    @property
    def longest_query_len(self) -> int:
        """Of a decode row in any forward. A parallel drafter's has accepted tokens, then masks."""
        return 2 * (self.verify_query_len - 1) if self.parallel_drafting else self.verify_query_len

    @property
    def max_verify_rows(self) -> int:
        """The most rows that a verify step can have."""
        if self.verify_query_len <= 1:
            return 0
        return min(
            self.max_num_seqs,
            _MAX_VERIFY_TOKENS // self.verify_query_len,
            self.max_num_batched_tokens // self.longest_query_len,
        )

    @property
    def max_num_samples(self) -> int:
        """The most tokens that one step samples."""
        return max(self.max_num_seqs, self.max_verify_rows * self.verify_query_len)

    @property
    def token_table_width(self) -> int:
        """A prompt that is only scored may have one token more than `max_model_len`."""
        return round_up(self.max_model_len + 1, _ROW_ALIGNMENT)

    @property
    def max_blocks(self) -> int:
        """The length of one sequence's block table in one cache group."""
        return round_up(self.blocks_for(self.max_model_len), _ROW_ALIGNMENT)

    def max_prefix_partials(self, num_rows: int) -> int:
        """Room for the partial results of shared prefixes: three levels, and their KV splits."""
        return 3 * num_rows + min(32 * num_rows, 1024)

    def blocks_for(self, num_tokens: int) -> int:
        return cdiv(num_tokens, self.block_size)
