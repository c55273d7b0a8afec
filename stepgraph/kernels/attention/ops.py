"""The attention operations of a traced model. `calls.py` names their arguments."""

import torch
from torch import Tensor

from stepgraph import torch_private
from stepgraph.kernels.attention.backends import BACKENDS
from stepgraph.kernels.attention.calls import (
    AttentionCall,
    CrossAttentionCall,
    EncoderAttentionCall,
    MLACall,
    RelativeAttentionCall,
)
from stepgraph.kernels.attention.paged_reference import rotate
from stepgraph.kernels.custom_op import define_op
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform

ATTENTION = "stepgraph::attention"
LATENT_ATTENTION = "stepgraph::latent_attention"
ENCODER_ATTENTION = "stepgraph::full_attention"  # users name it so in `splitting_ops`
CROSS_ATTENTION = "stepgraph::cross_attention"
RELATIVE_ATTENTION = "stepgraph::relative_attention"
ATTENTIONS = (ATTENTION, LATENT_ATTENTION, ENCODER_ATTENTION, CROSS_ATTENTION, RELATIVE_ATTENTION)


def _run_attention(call: AttentionCall) -> Tensor:
    for name in ("query", "key", "value", "gate", "sinks"):
        x = getattr(call, name)
        if x is not None and x.stride(-1) != 1:
            call = call._replace(**{name: x.contiguous()})
    backend = BACKENDS[call.layer.backend]
    platform = find_platform(call.layer.platform)
    if call.key is None:
        assert call.sinks is None
        return backend.attend_shared_kv(platform, call)
    if call.sinks is not None:
        return backend.attend_with_sinks(platform, call)
    if call.gate is not None:
        return backend.attend_gated(platform, call)
    if call.kv_scales is None and not call.output_quant.format:
        return backend.attend(platform, call)
    return backend.attend_quantized(platform, call)


def _run_mla(call: MLACall) -> Tensor:
    if call.query.stride(-1) != 1 or call.compressed.stride(-1) != 1:
        call = call._replace(
            query=with_dense_heads(call.query),
            compressed=with_dense_heads(call.compressed),
        )
    return BACKENDS[call.layer.backend].attend_mla(find_platform(call.layer.platform), call)


def _run_encoder_attention(call: EncoderAttentionCall) -> Tensor:
    query = with_dense_heads(call.query)
    key = with_dense_heads(call.key)
    value = with_dense_heads(call.value)
    platform = find_platform(call.platform)
    arguments = (query, key, value, call.positions, call.owners, call.scale)
    if call.mask.has_effect:
        return platform.attend_within_masked(*arguments, call.mask)
    if call.rows_are_images and platform.attend_within_images:
        return platform.attend_within_images(*arguments)
    return platform.attend_within(*arguments)


def _run_cross_attention(call: CrossAttentionCall) -> Tensor:
    query = with_dense_heads(call.query)
    platform = find_platform(call.platform)
    if call.encoder_lens is not None:
        return platform.attend_to_source_varlen(
            query, call.cache, call.rows, call.block_table, call.encoder_lens, call.scale
        )
    return platform.attend_to_source(
        query, call.cache, call.rows, call.block_table, call.num_encoder_tokens, call.scale
    )


def _run_relative_attention(call: RelativeAttentionCall) -> Tensor:
    query = with_dense_heads(call.query)
    key = with_dense_heads(call.key)
    value = with_dense_heads(call.value)
    position_scores = with_dense_heads(call.position_scores)
    return find_platform(call.platform).attend_relative(
        query, key, value, position_scores, call.rows, call.max_len, call.scale
    )


def with_dense_heads(x: Tensor) -> Tensor:
    """The kernels take any strides for tokens and heads, but not within a head."""
    return x if x.stride(-1) == 1 else x.contiguous()


def _like_query(
    call: AttentionCall | EncoderAttentionCall | CrossAttentionCall | RelativeAttentionCall,
) -> Tensor:
    return call.query.new_empty(call.query.shape)


def _like_attention_output(call: AttentionCall) -> Tensor:
    if not call.output_quant.format:
        return _like_query(call)
    num_tokens, num_heads, head_dim = call.query.shape
    return call.output_quant.empty(call.query, num_tokens, num_heads * head_dim)


def _like_mla_output(call: MLACall) -> Tensor:
    _, w_uv = call.mla.up_projections(call.query)
    num_heads, v_head_dim, _ = w_uv.shape
    return call.query.new_empty((call.query.shape[0], num_heads, v_head_dim))


define_named_op(
    ATTENTION, AttentionCall, _run_attention, _like_attention_output, mutates=("layer_cache",)
)
define_named_op(LATENT_ATTENTION, MLACall, _run_mla, _like_mla_output, mutates=("layer_cache",))
define_named_op(ENCODER_ATTENTION, EncoderAttentionCall, _run_encoder_attention, _like_query)
define_named_op(CROSS_ATTENTION, CrossAttentionCall, _run_cross_attention, _like_query)
define_named_op(RELATIVE_ATTENTION, RelativeAttentionCall, _run_relative_attention, _like_query)


def _rotate_patches(heads: Tensor, cos_sin: Tensor, platform: str) -> Tensor:
    return find_platform(platform).rotate_patches(with_dense_heads(heads), cos_sin.contiguous())


define_op("stepgraph::rotate_patches", _rotate_patches, lambda x, *_: x.new_empty(x.shape))


def _rotate(heads: Tensor, table: Tensor, positions: Tensor | None) -> Tensor:
    # Skipping the arithmetic saves a fifth of the trace's time. Wrong shapes still get its error.
    has_ranks = heads.ndim == 3 and table.ndim == 2
    if torch_private.needs_only_shapes(heads) and has_ranks and table.shape[1] <= heads.shape[2]:
        return heads.new_empty(heads.shape)
    return rotate(heads, table, positions)


# One node in a trace, which passes can match, yet plain arithmetic to Inductor.
torch.library.define("stepgraph::rotate", torch.library.infer_schema(rotate, mutates_args=()))
torch.library.impl("stepgraph::rotate", "CompositeImplicitAutograd", _rotate)
