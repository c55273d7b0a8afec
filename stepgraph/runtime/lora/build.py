"""Wiring LoRA: a variant of the model with adapter slots, for the steps that need one."""

import torch
from torch import Tensor

from stepgraph.models.backbone import Backbone
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.lora.files import AdapterReader
from stepgraph.runtime.lora.layers import LoRABuffers, make_lora_variant
from stepgraph.runtime.lora.slots import LoRAManager
from stepgraph.runtime.runner.variants import ModelVariant

_DEFAULT_MAX_LORAS = 1
_DEFAULT_MAX_RANK = 16


class LoRABuilder(FeatureBuilder):
    """Compiles the LoRA variant, and makes the manager of its adapter slots."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.enable_lora

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        if context.config.batch_invariant:  # two programs would round differently
            context.wiring.needs_base_variant = False

    def compile(self, resources: DeviceResources) -> None:
        buffers = resources.buffers
        lora_model, self._manager = self._make_variant(buffers.token_slots, buffers.sample_slots)
        compiled = resources.compiler.compile(lora_model, "adapters")

        wiring = self.context.wiring
        wiring.variants.append(ModelVariant(lora_model, compiled, self._manager.needed_by))
        tensors = self._manager.tensors()
        wiring.offloaded_tensors += tensors
        resources.budget.charge("adapters' slots", sum(tensor.nbytes for tensor in tensors))

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        return [self._manager]

    def make_request_checks(self) -> list[Feature]:
        no_slots = torch.empty(0, dtype=torch.int32, device="meta")
        _, manager = self._make_variant(no_slots, no_slots)
        return [manager]

    def _make_variant(
        self, token_slots: Tensor, sample_slots: Tensor
    ) -> tuple[Backbone, LoRAManager]:
        config = self.context.config
        plan = self.context.plan
        model = self.context.model
        buffers = LoRABuffers(
            max_loras=config.max_loras or _DEFAULT_MAX_LORAS,
            max_rank=config.max_lora_rank or _DEFAULT_MAX_RANK,
            adapter_slots=token_slots.new_full((plan.limits.max_num_seqs,), -1),
            token_slots=token_slots,
            sample_slots=sample_slots,
            platform=plan.platform_name,
        )
        lora_model, targets = make_lora_variant(model, buffers)
        reader = AdapterReader(model, targets)
        return lora_model, LoRAManager(buffers, targets, reader, config.hub_access)
