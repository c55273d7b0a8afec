"""Wiring weight updates and sleep mode."""

from stepgraph.runtime.builder import EngineState, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.weights.sleep import KV_CACHE, SleepMode
from stepgraph.runtime.weights.updates import updatable_weights


class WeightsBuilder(FeatureBuilder):
    def compile(self, state: EngineState) -> None:
        """Sleep mode moves tensors, so it comes after the last compilation and before any step."""
        context = self.context
        wiring = context.wiring
        if not context.config.enable_sleep_mode:
            return
        sleep_mode = SleepMode(context.plan.device, context.cleanup)
        with state.budget.moving_tensors():
            sleep_mode.adopt(
                reloadable=updatable_weights(context.model),
                kept=wiring.offloaded_tensors,
                scratch=[*wiring.scratch_tensors, state.buffers.logits],
            )
        wiring.sleep_mode = sleep_mode
        wiring.allocate_cache = sleep_mode.regions[KV_CACHE].empty

    def make_features(self, state: EngineState) -> list[Feature]:
        sleep_mode = self.context.wiring.sleep_mode
        return [sleep_mode, state.weights] if sleep_mode else [state.weights]
