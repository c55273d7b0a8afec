"""Measuring the memory that an encoder's activations take."""

from collections.abc import Callable

import torch

from stepgraph.runtime.runner.memory_budget import MemoryBudget


def profile_encoder(dummy_run: Callable[[], None], budget: MemoryBudget) -> None:
    if budget.device.type == "cuda":
        torch.cuda.empty_cache()
        budget.measure("compiler")
        dummy_run()
        budget.measure("the encoder's activations")
