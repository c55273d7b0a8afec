"""Pooling: requests whose result is an embedding instead of sampled tokens."""
