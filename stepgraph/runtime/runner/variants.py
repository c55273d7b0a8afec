"""Variants of the model that only some steps need, such as the LoRA variant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.runtime.scheduler.step import Step


@dataclass(frozen=True)
class ModelVariant:
    """One way to run the model, with its own compiled program and CUDA graphs."""

    forward: Callable[[Tensor, Batch], Tensor]
    """From token ids and the batch to hidden states."""
    head: Callable[[Tensor, Tensor], None]
    """Takes hidden states, and writes their logits to its second argument."""
    needed_by: Callable[[Step], bool] = lambda step: False


def variant_for(variants: Sequence[ModelVariant], step: Step) -> int:
    """The index of the last variant that the step needs, or else 0."""
    for index in range(len(variants) - 1, 0, -1):
        if variants[index].needed_by(step):
            return index
    return 0
