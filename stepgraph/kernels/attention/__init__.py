"""Attention: paged prefill, split-KV decode and verify, MLA, encoder and cross-attention."""
