"""Whether an engine generates or embeds, and which arguments then have no meaning."""

from stepgraph.config import EngineConfig
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.pooling_config import PoolingConfig, read_pooling_config
from stepgraph.models.registry import native_model_class

_GENERATION_ARGUMENTS = (
    "speculative_config",
    "logits_processors",
    "reasoning_config",
    "override_generation_config",
    "reasoning_parser",
    "tool_call_parser",
    "max_logprobs",
    "logprobs_mode",
    "kv_transfer_config",
    "pipeline_parallel_size",
)
_IMAGE_ARGUMENTS = ("mm_processor_kwargs", "image_cache_bytes")


def choose_task(
    checkpoint: Checkpoint, config: EngineConfig, model: ModelConfig
) -> PoolingConfig | None:
    """The pooling config, or None for an engine that generates."""
    model_class = native_model_class(model) or Backbone
    name = next(iter(model.get("architectures", [])), "this model")
    unsupported = model_class.unsupported_arguments
    if model_class.modality != "image":
        unsupported += _IMAGE_ARGUMENTS
    config.refuse(unsupported, name)
    if model_class.is_encoder and config.runner == "generate":
        raise ValueError(f'{name} is an encoder, which cannot generate; pass runner="pooling"')
    if not (model_class.is_encoder or config.runner == "pooling"):
        config.refuse(["pooler_config"], "an engine that generates")
        return None
    config.refuse(_GENERATION_ARGUMENTS, 'runner="pooling"')
    return read_pooling_config(checkpoint, model_class.is_encoder, config.pooler_config or {})
