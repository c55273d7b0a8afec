"""The import path `vllm.entrypoints`."""
