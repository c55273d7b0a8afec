"""Pooling: requests whose result is embeddings, labels or a score instead of sampled tokens."""
