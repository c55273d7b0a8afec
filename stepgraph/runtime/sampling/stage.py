"""The interface of a sampler stage: a batched logits processor, or logprobs."""

import abc

from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import Request

# Sampler levels. A step runs the stages up to the highest level that one of its requests needs.
PLAIN = 0  # temperature and seed, a checkpoint's suppressed tokens, and timestamp rules
BUILT_IN = 1  # also penalties, masks, bias, top-k, top-p and logprobs
CUSTOM = 2  # also the user's logits processors


class SamplerStage(Feature, abc.ABC):
    """One stage of the sampler. It owns its settings, in tables indexed by slot.

    Slots are reused, so `admit` must write them even for a sequence that does not use the stage.
    """

    level = BUILT_IN

    @abc.abstractmethod
    def wanted_by(self, request: Request) -> bool:
        """Whether the request uses this stage."""

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        """Change `logits` [rows, vocab] in place, before sampling.

        It runs inside a CUDA graph. Rows that do not use the stage must cost next to nothing.
        """

    def after_commit(self, logits: Tensor, draws: SampleRows) -> None:
        """Runs in the same graph, once the sampled tokens are in the slots' state.

        `logits` are the raw ones, and `draws` has only the rows whose tokens were accepted.
        """
