"""Wiring LoRA: a variant of the model with adapter slots, for the steps that need one."""

from stepgraph.runtime.builder import BuildContext, EngineState, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.lora.files import AdapterReader
from stepgraph.runtime.lora.layers import LoRABuffers, make_lora_variant
from stepgraph.runtime.lora.slots import LoRAManager
from stepgraph.runtime.runner.variants import ModelVariant

_DEFAULT_MAX_LORAS = 1
_DEFAULT_MAX_RANK = 16


class LoRABuilder(FeatureBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.enable_lora

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        if context.config.batch_invariant:  # two programs would round differently
            context.wiring.needs_base_variant = False

    def compile(self, state: EngineState) -> None:
        config = self.context.config
        plan = self.context.plan
        model = self.context.model
        token_slots = state.buffers.token_slots
        buffers = LoRABuffers(
            max_loras=config.max_loras or _DEFAULT_MAX_LORAS,
            max_rank=config.max_lora_rank or _DEFAULT_MAX_RANK,
            adapter_slots=token_slots.new_full((plan.limits.max_num_seqs,), -1),
            token_slots=token_slots,
            sample_slots=state.buffers.sample_slots,
            platform=plan.platform_name,
        )
        lora_model, targets = make_lora_variant(model, buffers)
        self._manager = LoRAManager(buffers, targets, AdapterReader(model, targets))
        compiled = state.compiler.compile(lora_model, plan.model_config, "adapters")

        wiring = self.context.wiring
        wiring.variants.append(ModelVariant(lora_model, compiled, self._manager.needed_by))
        tensors = self._manager.tensors()
        wiring.offloaded_tensors += tensors
        state.budget.charge("adapters' slots", sum(tensor.nbytes for tensor in tensors))

    def make_features(self, state: EngineState) -> list[Feature]:
        return [self._manager]
