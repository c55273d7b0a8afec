"""Wiring batch invariance. The plan has already chosen the platform's invariant operations."""

from stepgraph.models.layers.attention import MLAAttention
from stepgraph.models.layers.moe import Experts
from stepgraph.runtime.builder import BuildContext, FeatureBuilder


class BatchInvarianceBuilder(FeatureBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.batch_invariant

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        if any(isinstance(module, Experts | MLAAttention) for module in context.model.modules()):
            raise ValueError(
                "batch_invariant is for dense models, without experts or latent attention"
            )
        # cuBLAS chooses its kernel by the number of rows, so the LM head runs on ours.
        context.causal_lm.lm_head_platform = context.plan.platform_name
