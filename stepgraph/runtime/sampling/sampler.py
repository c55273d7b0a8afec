"""The sampler: it runs its stages over a step's logits, and then samples a token a row."""

from collections import abc

import numpy as np
from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.sampling.stage import PLAIN, SamplerStage
from stepgraph.runtime.sampling.state import SamplingState


class Sampler(Feature):
    """Owns the order of the stages, and the sampler level that each slot needs.

    A step runs at the highest level among its slots, and skips the stages above that level.
    """

    def __init__(
        self,
        platform: Platform,
        settings: SamplingState,
        raw_stages: abc.Sequence[SamplerStage],
        float32_stages: abc.Sequence[SamplerStage],
        output_stages: abc.Sequence[SamplerStage],
        min_level: int,
    ) -> None:
        """The three lists run in this order.

        - `raw_stages` change the model's logits in place, so raw logprobs show their effect.
        - `float32_stages` change a float32 copy. Level `PLAIN` makes no copy.
        - `output_stages` only read the logits, after sampling.
        """
        self._platform = platform
        self.settings = settings
        self._raw_stages = raw_stages
        self._float32_stages = float32_stages
        self.stages = [*raw_stages, *float32_stages, *output_stages]
        higher_levels = {stage.level for stage in self.stages if stage.level > min_level}
        self.levels = [min_level, *sorted(higher_levels)]
        self._slot_levels = np.zeros(settings.temperature.shape, np.int8)  # [slots]

    def admit(self, sequence: Sequence) -> None:
        self.settings.admit(sequence)
        level = self.levels[0]
        for stage in self.stages:
            if stage.wanted_by(sequence.request):
                level = max(level, stage.level)
        self._slot_levels[sequence.slot] = level

    def level(self, slots: np.ndarray) -> int:
        """The level of a step that runs these slots."""
        return int(self._slot_levels[slots].max())

    def sample(self, logits: Tensor, draws: SampleRows, level: int, sampled: Tensor) -> None:
        """Sample from `logits` [rows, vocab] into `sampled` [rows]."""
        settings = self.settings
        processed = logits
        cutoff = None
        if level > PLAIN:
            _apply_stages(self._raw_stages, logits, draws, level)
            processed = settings.processed_logits[: len(logits)]
            processed.copy_(logits)
            cutoff = settings.cutoff[: len(logits)]
        _apply_stages(self._float32_stages, processed, draws, level)
        self._platform.draw(
            processed, draws, settings.temperature.data, settings.seed.data, cutoff, sampled
        )

    def after_commit(self, logits: Tensor, draws: SampleRows, level: int) -> None:
        """Run the stages' work that needs the sampled tokens: penalty counts and logprobs."""
        for stage in self.stages:
            if stage.level <= level:
                stage.after_commit(logits, draws)


def _apply_stages(
    stages: abc.Sequence[SamplerStage], logits: Tensor, draws: SampleRows, level: int
) -> None:
    for stage in stages:
        if stage.level <= level:
            stage.apply(logits, draws)
