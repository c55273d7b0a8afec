"""The import path `vllm.v1`."""
