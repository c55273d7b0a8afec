"""Giving a planned model its weights."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.config import EngineConfig, checks
from stepgraph.models import registry
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.loading import weights
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.overrides import overridden
from stepgraph.models.loading.pooling_config import as_embedder
from stepgraph.models.quantization.packing import Packer
from stepgraph.models.quantization.schemes import config_with_scheme
from stepgraph.runtime.plan import Plan


def read_model_config(checkpoint: Checkpoint, config: EngineConfig) -> ModelConfig:
    """config.json with `hf_overrides`, before a family's defaults."""
    fields = config_with_scheme(checkpoint, config.quantization)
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
        fields = overridden(fields, overrides, _class_for_overrides(fields, config))
    return ModelConfig(_for_runner(fields, config))


def _class_for_overrides(fields: dict[str, Any], config: EngineConfig) -> type[CausalLM]:
    """The class whose fields may be overridden. Only its name and its decoder's matter here."""
    texts = [source.get("text_config") or {} for source in (fields, config.hf_overrides)]
    text = checks.mapping("text_config", texts[0]) | checks.mapping("text_config", texts[1])
    names = _for_runner({"architectures": fields["architectures"], "text_config": text}, config)
    return registry.find_model_class(ModelConfig(names), config.model_impl)


def _for_runner(fields: dict[str, Any], config: EngineConfig) -> dict[str, Any]:
    return as_embedder(fields) if config.runner == "pooling" else fields


def packer_for(plan: Plan) -> Packer | None:
    scheme = plan.quantization
    return Packer(scheme, plan.device, plan.platform_name) if scheme else None


def stored_tensors(checkpoint: Checkpoint, load_format: str) -> Iterator[tuple[str, Tensor]]:
    if load_format != "dummy":
        yield from checkpoint.tensors(load_format)


def load_model(
    model: CausalLM,
    tensors: Iterable[tuple[str, Tensor]],
    config: EngineConfig,
    plan: Plan,
    borrowed: Mapping[str, nn.Parameter],
) -> None:
    """`borrowed` are another model's parameters, which stand in for those of the same names."""
    packer, device = packer_for(plan), plan.device
    if config.load_format == "dummy":
        weights.randomize_weights(model, config.seed, device, plan.dtype, packer, borrowed)
    else:
        weights.load_weights(model, tensors, device, plan.dtype, packer, borrowed)
    model.finish_loading()
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what packing needed on the way
