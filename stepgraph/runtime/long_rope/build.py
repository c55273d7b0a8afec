"""Wiring LongRoPE, for a model whose context can outgrow its short factors."""

import functools

from stepgraph.models.layers.long_rope import find_long_rope
from stepgraph.runtime.builder import DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.long_rope.factors import LongRopeFlags, LongRopeScheduler


class LongRopeBuilder(FeatureBuilder):
    """It is always enabled: a model on transformers' code shows its RoPE only once it is loaded."""

    def before_compile(self, resources: DeviceResources) -> None:
        self._features: list[Feature] = []
        switch = find_long_rope(self.context.model)
        if switch is None:
            return
        plan = self.context.plan
        flags = switch.allocate(plan.limits.max_num_batched_tokens, plan.device)
        self._features.append(LongRopeFlags(flags, plan.limits.max_num_seqs))
        self.context.wiring.scheduler_class = functools.partial(
            LongRopeScheduler, switch.short_context
        )

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        return self._features
