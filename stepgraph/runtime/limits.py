"""The sizes that an engine's buffers are built for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    vocab_size: int
    chunked_prefill: bool = True

    @property
    def max_blocks(self) -> int:
        """Of one sequence."""
        return self.blocks_for(self.max_model_len)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
