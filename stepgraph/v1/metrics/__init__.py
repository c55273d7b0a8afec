"""The import path `vllm.v1.metrics`."""
