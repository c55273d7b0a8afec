"""CUDA graphs: which steps have one, and how it is captured and replayed."""
