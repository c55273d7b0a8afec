"""A checkpoint's image processor settings, and whether an engine loads Qwen's vision tower."""

from typing import Any

from stepgraph.config import EngineConfig, checks
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.qwen_vl import QwenVL
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.registry import native_model_class


def read_image_processor_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """transformers 5 nests the settings in one file, and 4 gives them a file of their own."""
    processor = checkpoint.read_json("processor_config.json", required_offline=False) or {}
    nested = processor.get("image_processor")
    if nested is not None:
        return checks.mapping("image_processor in processor_config.json", nested)
    return checkpoint.read_json("preprocessor_config.json", required_offline=False)


def without_unused_tower(
    fields: dict[str, Any], checkpoint: Checkpoint, config: EngineConfig
) -> dict[str, Any]:
    """config.json's fields. If Qwen's tower is left out, `language_model_only` has the reason."""
    if not fields.get("vision_config"):
        return fields
    model_class = native_model_class(ModelConfig(fields))
    if model_class is None or not issubclass(model_class, QwenVL):
        return fields
    if config.language_model_only or (config.limit_mm_per_prompt or {}).get("image") == 0:
        reason = "no images are allowed"
    elif config.runner == "pooling" or config.pipeline_parallel_size > 1:
        reason = "pooling and pipeline parallelism take no images"
    elif not _is_qwens(read_image_processor_config(checkpoint)):
        reason = "the checkpoint has no preprocessor_config.json of Qwen's image processor"
    else:
        return fields
    return fields | {"language_model_only": reason}


def _is_qwens(settings: dict[str, Any] | None) -> bool:
    """Some exports name a class after the model, which transformers lacks, for the same one."""
    if settings is None:
        return False
    return str(settings.get("image_processor_type", "Qwen")).startswith("Qwen")
