"""Whether an engine generates or pools, and which arguments then have no meaning."""

from stepgraph.config import EngineConfig
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.classifiers import split_classifier_name
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.pooling_config import read_pooling_config
from stepgraph.models.pooling import PoolingConfig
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
    is_classifier = split_classifier_name([name]) is not None
    only_pools = model_class.is_encoder or is_classifier
    if only_pools and config.runner == "generate":
        kind = "a classifier" if is_classifier else "an encoder"
        raise ValueError(f'{name} is {kind}, which cannot generate; pass runner="pooling"')
    if not (only_pools or config.runner == "pooling"):
        config.refuse(["pooler_config"], "an engine that generates")
        return None
    config.refuse(_GENERATION_ARGUMENTS, 'runner="pooling"')
    asked = config.pooler_config or {}
    return read_pooling_config(checkpoint, model, model_class.is_encoder, asked)
