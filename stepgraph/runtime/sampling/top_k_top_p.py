"""`min_p`, `top_k` and `top_p`. They leave the logits alone, and give each row a cutoff."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import SamplerStage
from stepgraph.runtime.sampling.state import SamplingState

_NO_TRUNCATION = (0.0, 0, 1.0)


class Truncation(SamplerStage):
    """Owns each slot's (min_p, top_k, top_p), and writes `SamplingState.cutoff` from them."""

    def __init__(self, platform: Platform, memory: SlotMemory, settings: SamplingState) -> None:
        self._platform = platform
        self._settings = settings
        self._truncation = memory.table(3, torch.float32)  # [slots, 3]

    def wanted_by(self, request: Request) -> bool:
        return self._truncation_of(request) != _NO_TRUNCATION

    def admit(self, sequence: Sequence) -> None:
        self._truncation.set_row(sequence.slot, self._truncation_of(sequence.request))

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        temperature = self._settings.temperature.data
        cutoff = self._settings.cutoff[: len(logits)]
        self._platform.find_cutoffs(logits, draws, temperature, self._truncation.data, cutoff)

    def _truncation_of(self, request: Request) -> tuple[float, int, float]:
        params = request.params
        if not params.temperature:  # greedy: none of the three can remove the best token
            return _NO_TRUNCATION
        vocab_size = self._settings.processed_logits.shape[1]
        top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        return params.min_p, top_k, max(params.top_p, 1e-30)
