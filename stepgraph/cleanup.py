"""The functions that programs written for vLLM call when they are done with an engine."""

import gc
import sys

import torch


def release_memory() -> None:
    """Free the engines that nothing refers to. Each takes its workers and their groups with it."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """`release_memory`, and with `shutdown_ray` also `ray.shutdown`."""
    if shutdown_ray and "ray" in sys.modules:
        sys.modules["ray"].shutdown()
    release_memory()
