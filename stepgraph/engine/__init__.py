"""The import path `vllm.engine`."""
