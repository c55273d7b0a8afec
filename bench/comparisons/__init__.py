"""stepgraph beside vLLM, transformers and sentence-transformers."""
