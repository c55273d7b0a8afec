"""The import path `vllm.v1.engine`."""
