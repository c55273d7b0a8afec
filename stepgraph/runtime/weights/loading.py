"""Reading the model's config and loading its weights, as an engine's settings ask."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.config import EngineConfig, checks
from stepgraph.models import registry
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.classifiers import split_classifier_name
from stepgraph.models.loading import weights
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.image_processor_config import without_unused_tower
from stepgraph.models.loading.overrides import apply_hf_overrides
from stepgraph.models.loading.pooling_config import as_pooling_fields
from stepgraph.models.loading.sentence_transformers import module_weights
from stepgraph.models.pooling import PoolingConfig
from stepgraph.models.quantization.kv_scales import KVScaleLoader
from stepgraph.models.quantization.loader import QuantizedLoader, has_quantized_layers
from stepgraph.models.quantization.schemes import (
    kv_cache_scheme,
    quantization_fields,
    read_config_with_quantization,
)
from stepgraph.runtime.planning.plan import Plan

logger = logging.getLogger("stepgraph")


def read_model_config(checkpoint: Checkpoint, config: EngineConfig) -> ModelConfig:
    """config.json with `hf_overrides`, before a family's defaults."""
    fields = read_config_with_quantization(checkpoint, config.quantization)
    if config.load_format != "dummy" and not config.enable_lora and checkpoint.has_adapter():
        raise ValueError(
            f"{checkpoint.name!r} holds a PEFT adapter (adapter_config.json), which would be "
            "ignored. To apply it, pass enable_lora=True and a LoRARequest with this path. If "
            "the weights have it merged, or you want the base model, use a copy without that file"
        )
    overrides = dict(config.hf_overrides)
    overrides.pop("max_model_len", None)  # the plan reads it
    names = overrides.get("architectures") or registry.architectures_of(fields | overrides)
    fields = fields | {"architectures": names}
    if overrides:
        fields = apply_hf_overrides(fields, overrides, _class_for_overrides(fields, config))
    return ModelConfig(_for_runner(without_unused_tower(fields, checkpoint, config), config))


def _class_for_overrides(fields: dict[str, Any], config: EngineConfig) -> type[Backbone]:
    """The class whose fields may be overridden. It is found from architectures and text_config."""
    stated = checks.mapping("text_config", fields.get("text_config") or {})
    overrides = checks.mapping("text_config", config.hf_overrides.get("text_config") or {})
    identifying = {"architectures": fields["architectures"], "text_config": stated | overrides}
    model_config = ModelConfig(_for_runner(identifying, config))
    return registry.find_model_class(model_config, config.model_impl)


def _for_runner(fields: dict[str, Any], config: EngineConfig) -> dict[str, Any]:
    pools = config.runner == "pooling" or split_classifier_name(fields["architectures"])
    return as_pooling_fields(fields) if pools else fields


def quantized_loader_for(plan: Plan) -> QuantizedLoader | None:
    scheme = plan.quantization
    return QuantizedLoader(scheme, plan.device, plan.platform_name) if scheme else None


def kv_scale_loader_for(plan: Plan) -> KVScaleLoader | None:
    fields = quantization_fields(plan.model_config)
    if not (fields or plan.quantization):
        return None
    is_fp8_cache = plan.cache_dtype == torch.float8_e4m3fn
    return KVScaleLoader(is_fp8_cache, bool(kv_cache_scheme(fields)), plan.device)


def stored_tensors(
    checkpoint: Checkpoint, load_format: str, pooling: PoolingConfig | None = None
) -> Iterator[tuple[str, Tensor]]:
    if load_format != "dummy":
        yield from checkpoint.tensors(load_format)
        yield from module_weights(checkpoint, pooling.weight_folders if pooling else ())


def load_model(
    model: Backbone,
    tensors: Iterable[tuple[str, Tensor]],
    config: EngineConfig,
    plan: Plan,
    borrowed: Mapping[str, nn.Parameter],
) -> None:
    """`borrowed` are another model's parameters, which this one shares and does not load."""
    quantized_loader = quantized_loader_for(plan)
    kv_scale_loader = kv_scale_loader_for(plan)
    device = plan.device
    if kv_scale_loader:
        kv_scales, tensors = kv_scale_loader.split(tensors)
    if config.load_format == "dummy":
        weights.randomize_weights(
            model, config.seed, device, plan.dtype, quantized_loader, borrowed
        )
    else:
        weights.load_weights(model, tensors, device, plan.dtype, quantized_loader, borrowed)
    model.finish_loading()
    if kv_scale_loader:
        kv_scale_loader.load(model, kv_scales, is_dummy=config.load_format == "dummy")
    if device.type == "cuda":
        torch.cuda.empty_cache()  # free the temporaries of quantized loading


def check_quantized(model: Backbone, config: EngineConfig, plan: Plan) -> None:
    """A checkpoint that was dequantized and saved again often keeps its quantization_config."""
    if plan.quantization is None or has_quantized_layers(model):
        return
    problem = f"the scheme is {plan.quantization}, but no layer of the checkpoint is quantized"
    # One stage of a pipeline may hold only layers that the scheme leaves out.
    if (config.quantization or config.quantize_activations) and config.pipeline_parallel_size == 1:
        raise ValueError(
            f'{problem}; to run it as it is, or with quantization="fp8", pass '
            'hf_overrides={"quantization_config": None}'
        )
    logger.warning("%s, so all run unquantized", problem)
