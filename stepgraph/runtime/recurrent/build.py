"""Wiring a model with recurrent layers, and refusing the features that cannot serve one."""

from stepgraph.models.registry import recurrent_layers
from stepgraph.runtime.builder import BuildContext, FeatureBuilder


class RecurrentBuilder(FeatureBuilder):
    """It sees the whole model, so a pipeline stage without such layers decides as the others do."""

    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return bool(recurrent_layers(context.model))

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        config = context.config
        if config.kv_transfer_config is not None:
            raise ValueError(
                f"{config.model!r} has recurrent layers, and a KV connector does not store their "
                "state; leave out kv_transfer_config"
            )
        if config.batch_invariant:
            raise ValueError(
                f"batch_invariant cannot cover {config.model!r}: its recurrent layers round "
                "differently in prefill and in decode"
            )
        context.wiring.has_recurrent_state = True
