"""Giving a planned model its weights."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from stepgraph.config import EngineConfig
from stepgraph.models import weights
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.checkpoint import Checkpoint, read_weights
from stepgraph.models.config import ModelConfig, overridden
from stepgraph.models.embedding_recipe import as_embedder
from stepgraph.models.quantization.packing import Packer
from stepgraph.models.quantization.schemes import config_with_scheme
from stepgraph.plan import Plan


def read_model_config(checkpoint: Checkpoint, config: EngineConfig) -> ModelConfig:
    fields = config_with_scheme(checkpoint, config.quantization)
    fields = overridden(fields, config.hf_overrides)
    return ModelConfig(as_embedder(fields) if config.runner == "pooling" else fields)


def packer_for(plan: Plan) -> Packer | None:
    scheme = plan.quantization
    return Packer(scheme, plan.device, plan.platform_name) if scheme else None


def stored_tensors(checkpoint: Checkpoint, load_format: str) -> Iterator[tuple[str, Tensor]]:
    for path in checkpoint.weight_files(load_format) if load_format != "dummy" else ():
        yield from read_weights(path)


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
