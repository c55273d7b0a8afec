"""Ways of running the model that only some steps need. Each has its own program and graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.runtime.scheduler.scheduler import Step


@dataclass(frozen=True)
class ModelVariant:
    forward: Callable[[Tensor, Batch], Tensor]
    head: Callable[[Tensor, Tensor], None]
    needed_by: Callable[[Step], bool] = lambda step: False


def variant_for(variants: Sequence[ModelVariant], step: Step) -> int:
    """The last one that the step needs, or else the first."""
    for index in range(len(variants) - 1, 0, -1):
        if variants[index].needed_by(step):
            return index
    return 0
