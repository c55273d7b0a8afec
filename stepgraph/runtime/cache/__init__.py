"""The paged KV cache: its tensors, the block pool and each sequence's block tables."""
