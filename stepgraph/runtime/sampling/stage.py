"""One ordered step of the sampler."""

import abc

from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import Request

PLAIN, BUILT_IN, CUSTOM = range(3)
"""A step runs the stages up to the highest level that one of its requests needs."""


class Stage(Feature, abc.ABC):
    """It keeps its settings in slot tables, which `admit` must write for every sequence."""

    level = BUILT_IN

    @abc.abstractmethod
    def wanted_by(self, request: Request) -> bool: ...

    def apply(self, scores: Tensor, draws: Draws) -> None:
        """Runs inside a graph. Rows that do not want the stage must cost next to nothing."""

    def report(self, logits: Tensor, draws: Draws) -> None:
        """The same, once the tokens are in the state. `draws` has only those that were kept."""
