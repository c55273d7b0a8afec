"""DeepSeek's sparse attention: compressors, the lightning indexer, and attention over its top-k."""
