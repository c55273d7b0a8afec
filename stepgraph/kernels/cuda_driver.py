"""Calling CUDA's driver, for what torch does not offer."""

from typing import Any

import torch


def call_driver(name: str, *arguments: Any) -> Any:
    """Returns the function's result, if it has one, and raises in place of its status."""
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the GPU has too little free memory for the engine")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None
