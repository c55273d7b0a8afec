"""Wiring weight updates and sleep mode."""

from stepgraph.runtime.builder import DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.weights.sleep import KV_CACHE, SleepMode
from stepgraph.runtime.weights.updates import updatable_weights


class WeightsBuilder(FeatureBuilder):
    def compile(self, resources: DeviceResources) -> None:
        """Sleep mode moves tensors, so it comes after the last compilation and before any step."""
        context = self.context
        wiring = context.wiring
        if not context.config.enable_sleep_mode:
            return
        sleep_mode = SleepMode(context.plan.device, context.cleanup)
        with resources.budget.moving_tensors():
            sleep_mode.adopt(
                reloadable=updatable_weights(context.model),
                kept=wiring.offloaded_tensors,
                scratch=[*wiring.scratch_tensors, resources.buffers.logits],
            )
        wiring.sleep_mode = sleep_mode
        wiring.allocate_cache = sleep_mode.regions[KV_CACHE].empty

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        sleep_mode = self.context.wiring.sleep_mode
        return [sleep_mode, resources.weight_updater] if sleep_mode else [resources.weight_updater]
