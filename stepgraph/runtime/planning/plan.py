"""The plan: everything that is decided before a weight is read.

A choice that the user forced and that cannot work is an error.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from stepgraph.compile.dumps.report import EngineFacts
from stepgraph.compile.settings import CompileSettings
from stepgraph.config import EngineConfig
from stepgraph.graphs.keys import GraphPolicy
from stepgraph.kernels.attention.backend import AttentionBackend
from stepgraph.kernels.platforms import Platform, find_platform, register_batch_invariant
from stepgraph.models import registry
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.models.pooling import PoolingConfig
from stepgraph.models.quantization.schemes import Scheme, quantization_fields
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.planning.attention import (
    check_attention_backend,
    choose_attention_backend,
    choose_prefix_sharing,
)
from stepgraph.runtime.planning.choices import Choices
from stepgraph.runtime.planning.compilation import (
    choose_compilation,
    choose_compiling_while_loading,
    choose_last_tokens_only,
    choose_precompilation,
    choose_splitting_ops,
)
from stepgraph.runtime.planning.cuda_graphs import choose_graphs
from stepgraph.runtime.planning.device import choose_device, choose_dtype, choose_platform
from stepgraph.runtime.planning.quantization import choose_cache_dtype, choose_quantization
from stepgraph.runtime.planning.sizes import choose_limits, choose_steps_in_flight


@dataclass(frozen=True)
class Plan:
    """The settings of one model in an engine, with nothing left automatic."""

    model_class: type[Backbone]
    model_config: ModelConfig
    pooling: PoolingConfig | None
    """None for an engine that generates."""
    platform_name: str
    """What `find_platform` takes. With batch_invariant, it names that variant of the platform."""
    platform: Platform
    device: torch.device
    dtype: torch.dtype
    quantization: Scheme | None
    cache_dtype: torch.dtype
    attention_backend: AttentionBackend
    limits: Limits
    steps_in_flight: int
    compile: CompileSettings
    precompiles: bool
    """Whether a start on a cold cache compiles all Triton kernels at once."""
    compiles_while_loading: bool
    graphs: GraphPolicy
    graph_breaks: tuple[str, ...]
    """The operations that piecewise CUDA graphs leave out."""
    choices: Choices
    num_redundant_experts: int | None = None
    """None if experts are not balanced."""

    @property
    def architecture(self) -> str | None:
        return next(iter(self.model_config.get("architectures") or ()), None)

    @property
    def task(self) -> Literal["generate", "pooling"]:
        return "pooling" if self.pooling else "generate"

    @property
    def quantizes_activations(self) -> bool:
        return self.quantization is not None and self.quantization.quantizes_activations


def make_plan(
    config: EngineConfig,
    model_config: ModelConfig,
    model_class: type[Backbone] | None = None,
    pooling: PoolingConfig | None = None,
    device: torch.device | None = None,
) -> Plan:
    """By default the config's architecture decides `model_class`, and the platform `device`."""
    choices = Choices()
    model_class = model_class or _choose_model_class(config, model_config, choices)
    model_config = model_class.read_config(model_config)
    if pooling:
        choices.choose("pooling", None, pooling.describe(), pooling.reason)

    platform_name = choose_platform(config, choices)
    platform = find_platform(platform_name)
    device = device or choose_device(config, platform_name, platform, choices)
    dtype = choose_dtype(config, model_config, model_class, device, choices)
    limits = choose_limits(config, model_class, model_config, pooling, device, choices)
    model_config.max_model_len = limits.max_model_len
    quantization = choose_quantization(config, model_config, platform_name, device, choices)
    cache_dtype = choose_cache_dtype(config, model_config, platform_name, device, dtype, choices)
    is_quantized = quantization is not None or bool(quantization_fields(model_config))

    attention = choose_attention_backend(config, choices)
    splitting_ops = choose_splitting_ops(config.compilation_config)
    has_fused_kernels = platform_name == "triton" and attention.fuses_rope
    compilation = choose_compilation(
        config, device, limits, splitting_ops, has_fused_kernels, choices
    )
    capturable = platform.capturable and device.type == "cuda"
    shares_prefixes = choose_prefix_sharing(
        config, model_class, model_config, platform, attention, pooling is None, choices
    )
    last_tokens = choose_last_tokens_only(config, model_class, compilation, limits, choices)
    graphs = choose_graphs(
        config, capturable, attention, limits, shares_prefixes, last_tokens, choices
    )
    check_attention_backend(attention, config, model_class, model_config, graphs, splitting_ops)

    if config.batch_invariant:
        _check_batch_invariance(compilation)
        choices.choose("batch_invariant", True, False, "the default")
        platform_name = register_batch_invariant(platform_name)
        platform = find_platform(platform_name)
    return Plan(
        model_class=model_class,
        model_config=model_config,
        pooling=pooling,
        platform_name=platform_name,
        platform=platform,
        device=device,
        dtype=dtype,
        quantization=quantization,
        cache_dtype=cache_dtype,
        attention_backend=attention,
        limits=limits,
        steps_in_flight=choose_steps_in_flight(limits, platform.capturable),
        compile=replace(compilation, engine=_engine_facts(config, graphs, choices)),
        precompiles=choose_precompilation(config, model_class, limits, has_fused_kernels),
        compiles_while_loading=choose_compiling_while_loading(
            config, model_class, compilation, is_quantized
        ),
        graphs=graphs,
        graph_breaks=splitting_ops,
        choices=choices,
        num_redundant_experts=config.num_redundant_experts,
    )


def _choose_model_class(
    config: EngineConfig, model_config: ModelConfig, choices: Choices
) -> type[Backbone]:
    own_class = registry.native_model_class(model_config)
    model_class = registry.find_model_class(model_config, config.model_impl)
    impl = "stepgraph" if model_class is own_class else "transformers"
    if own_class is None:
        reason = "stepgraph has no class for this architecture"
    elif model_class is own_class:
        reason = "stepgraph has a class for this architecture"
    else:
        reason = "only transformers' code has this type of RoPE"
    choices.choose("model_impl", None if config.model_impl == "auto" else impl, impl, reason)
    if reason := model_config.get("language_model_only"):
        stated = isinstance(reason, str)
        choices.choose("vision tower", None, False, reason if stated else "config.json has none")
    return model_class


def _engine_facts(config: EngineConfig, graphs: GraphPolicy, choices: Choices) -> EngineFacts:
    return EngineFacts(
        model=str(config.model),
        cudagraph_mode=graphs.mode.name,
        cudagraph_reason=choices["cudagraph_mode"].reason,
        capture_sizes=graphs.asked_sizes,
    )


def _check_batch_invariance(compilation: CompileSettings) -> None:
    if "fuse_projections" not in compilation.passes:
        raise ValueError("batch_invariant needs compilation mode 2 or 3, with fuse_projections")
    if compilation.compile_sizes:
        raise ValueError("batch_invariant needs one program for all sizes, so no compile_sizes")
