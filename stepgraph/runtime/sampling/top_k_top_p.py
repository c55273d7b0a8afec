"""`min_p`, `top_k` and `top_p`. They leave the scores alone, and give the draw a cutoff."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.settings import SamplingState
from stepgraph.runtime.sampling.stage import Stage

_OFF = (0.0, 0, 1.0)


class Truncation(Stage):
    def __init__(self, platform: Platform, memory: SlotMemory, settings: SamplingState) -> None:
        self._platform, self._settings = platform, settings
        self._limits = memory.table(3, torch.float32)

    def wanted_by(self, request: Request) -> bool:
        return self._limits_of(request) != _OFF

    def admit(self, sequence: Sequence) -> None:
        self._limits.set_row(sequence.slot, self._limits_of(sequence.request))

    def apply(self, scores: Tensor, draws: Draws) -> None:
        temperature, cutoff = self._settings.temperature.data, self._settings.cutoff[: len(scores)]
        self._platform.find_cutoffs(scores, draws, temperature, self._limits.data, cutoff)

    def _limits_of(self, request: Request) -> tuple[float, int, float]:
        params = request.params
        if not params.temperature:  # the best token survives them all
            return _OFF
        top_k = params.top_k if 0 < params.top_k < self._settings.scores.shape[1] else 0
        return params.min_p, top_k, max(params.top_p, 1e-30)
