"""The speed of `stepgraph generate` and of its input formats."""
