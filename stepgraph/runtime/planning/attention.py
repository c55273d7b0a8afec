"""Choosing the attention backend, and refusing what it does not support."""

from stepgraph.config import EngineConfig
from stepgraph.graphs.keys import GraphPolicy
from stepgraph.kernels.attention.backend import AttentionBackend
from stepgraph.kernels.attention.backends import BACKENDS, DEFAULT_BACKEND
from stepgraph.kernels.attention.ops import ATTENTION
from stepgraph.kernels.batch import PREFIX_TILE
from stepgraph.kernels.platforms import Platform
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.runtime.planning.choices import Choices


def choose_attention_backend(config: EngineConfig, choices: Choices) -> AttentionBackend:
    asked = config.attention_backend
    return BACKENDS[choices.choose("attention_backend", asked, DEFAULT_BACKEND.name, "the default")]


def choose_prefix_sharing(
    config: EngineConfig,
    model_class: type[Backbone],
    model_config: ModelConfig,
    platform: Platform,
    backend: AttentionBackend,
    generates: bool,
    choices: Choices,
) -> bool:
    """Whether decode rows may read a shared prefix together."""
    is_mla = bool(model_config.get("kv_lora_rank"))
    max_sharing_heads = PREFIX_TILE * config.tensor_parallel_size // 2
    obstacle = None
    if not generates:
        obstacle = "no row decodes"
    elif config.batch_invariant:
        obstacle = "with batch_invariant, a row's rounding must not depend on the other rows"
    elif config.enable_dbo:
        obstacle = "with enable_dbo, rows that share may lie in different halves of a step"
    elif model_class.has_sparse_attention:
        obstacle = "in sparse attention each row selects its own keys"
    elif not backend.shares_prefixes:
        obstacle = f"{backend.display_name} reads each row's keys apart"
    elif not platform.shares_prefixes:
        obstacle = "the platform does not set shares_prefixes"
    elif is_mla and model_config.num_attention_heads > max_sharing_heads:
        obstacle = "one row's heads leave a tile of queries no room for a second row"
    reason = obstacle or "a shared prefix is read once wherever that pays"
    asked = config.disable_cascade_attn or None
    return not choices.choose("disable_cascade_attn", asked, obstacle is not None, reason)


def check_attention_backend(
    backend: AttentionBackend,
    config: EngineConfig,
    model_class: type[Backbone],
    model_config: ModelConfig,
    graphs: GraphPolicy,
    splitting_ops: tuple[str, ...],
) -> None:
    if backend.why_not_capturable and graphs.sizes and ATTENTION not in splitting_ops:
        raise ValueError(
            f"{backend.display_name} cannot be captured, so splitting_ops must hold it"
        )
    has_latents = model_config.get("kv_lora_rank") or model_class.has_sparse_attention
    if has_latents and not backend.supports_mla:
        raise ValueError(f'attention_backend="{backend.name}" cannot read a cache of latents')
    if config.batch_invariant and not backend.supports_batch_invariance:
        names = [f'"{x.name}"' for x in BACKENDS.values() if x.supports_batch_invariance]
        raise ValueError(f"batch_invariant needs attention_backend={' or '.join(names)}")
