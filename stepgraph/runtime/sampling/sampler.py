"""The order in which logits become a token."""

from collections.abc import Sequence as Many

import numpy as np
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.sampling.settings import SamplingState
from stepgraph.runtime.sampling.stage import PLAIN, Stage


class Sampler(Feature):
    def __init__(
        self,
        platform: Platform,
        settings: SamplingState,
        on_logits: Many[Stage],
        on_scores: Many[Stage],
        on_commit: Many[Stage],
        lowest_level: int,
    ) -> None:
        """Stages work on the raw logits, on their float32 copy, or on the logits after the draw."""
        self._platform, self.settings = platform, settings
        self._on_logits, self._on_scores = on_logits, on_scores
        self.stages = [*on_logits, *on_scores, *on_commit]
        self.levels = sorted({lowest_level, *(max(lowest_level, x.level) for x in self.stages)})
        self._levels = np.zeros(settings.temperature.shape, np.int8)

    def admit(self, sequence: Sequence) -> None:
        self.settings.admit(sequence)
        levels = (stage.level for stage in self.stages if stage.wanted_by(sequence.request))
        self._levels[sequence.slot] = max([self.levels[0], *levels])

    def level(self, slots: np.ndarray) -> int:
        return int(self._levels[slots].max())

    def sample(self, logits: Tensor, draws: Draws, level: int, sampled: Tensor) -> None:
        settings, scores, cutoff = self.settings, logits, None
        if level > PLAIN:
            _apply(self._on_logits, logits, draws, level)
            scores, cutoff = settings.scores[: len(logits)], settings.cutoff[: len(logits)]
            scores.copy_(logits)
        _apply(self._on_scores, scores, draws, level)
        temperature, seed = settings.temperature.data, settings.seed.data
        self._platform.draw(scores, draws, temperature, seed, cutoff, sampled)

    def report(self, logits: Tensor, draws: Draws, level: int) -> None:
        for stage in self.stages:
            if stage.level <= level:
                stage.report(logits, draws)


def _apply(stages: Many[Stage], values: Tensor, draws: Draws, level: int) -> None:
    for stage in stages:
        if stage.level <= level:
            stage.apply(values, draws)
