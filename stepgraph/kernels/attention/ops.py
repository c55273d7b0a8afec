"""The operations that appear by name in a traced model."""

from typing import Any

import torch
from torch import Tensor

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.paged_reference import RopeParams, apply_qk_norm_and_rope, rotate
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.custom_op import define_op
from stepgraph.kernels.platforms import find_platform

ATTENTION = "stepgraph::attention"
LATENT_ATTENTION = "stepgraph::latent_attention"
FULL_ATTENTION = "stepgraph::full_attention"
CROSS_ATTENTION = "stepgraph::cross_attention"
ATTENTIONS = (ATTENTION, LATENT_ATTENTION, FULL_ATTENTION, CROSS_ATTENTION)


def layer_arguments(batch: Batch, cache_index: int, group: int) -> tuple[Any, ...]:
    """A layer's part of the batch, as an operation takes it: in loose tensors and strings."""
    return (
        batch.caches[cache_index], batch.positions, batch.owners, batch.rows,
        batch.block_tables[group], batch.decode_work, batch.prefill_work, batch.platform,
        batch.attention_backend,
    )  # fmt: skip


def _attention(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor | None, query_gain: Tensor | None,
    key_gain: Tensor | None, eps: float, cache: Tensor, positions: Tensor, owners: Tensor,
    rows: Tensor, block_table: Tensor, decode_work: Tensor, prefill_work: Tensor, platform: str,
    backend: str, scale: float, window: int, cap: float,
) -> Tensor:  # fmt: skip
    """Store `key` and `value` in `cache`, then attend. All are [tokens, heads, head_size]."""
    batch = Batch(
        positions, owners, rows, (block_table,), decode_work, prefill_work, (cache,), platform,
        backend,
    )  # fmt: skip
    query, key, value = map(_with_dense_heads, (query, key, value))
    operations, rotation = find_platform(platform), RopeParams(table, query_gain, key_gain, eps)
    scoring = ScoreParams(scale, window, cap)
    if operations.store_and_attend and backend == "paged":
        return operations.store_and_attend(query, key, value, rotation, cache, batch, scoring)
    query, key = apply_qk_norm_and_rope(query, key, rotation, positions)
    operations.write_cache(key, value, cache, batch)
    if backend == "flex":
        from stepgraph.kernels.attention import flex  # imports the compiler

        return flex.attend(query, cache, batch, scoring)
    return operations.attend(query, cache, batch, scoring)


def _latent_attention(
    query: Tensor, compressed: Tensor, gain: Tensor, eps: float, table: Tensor, interleaved: bool,
    expansion: Tensor, cache: Tensor, positions: Tensor, owners: Tensor,
    rows: Tensor, block_table: Tensor, decode_work: Tensor, prefill_work: Tensor, platform: str,
    backend: str, scale: float,
) -> Tensor:  # fmt: skip
    batch = Batch(
        positions, owners, rows, (block_table,), decode_work, prefill_work, (cache,), platform,
        backend,
    )  # fmt: skip
    query, compressed = map(_with_dense_heads, (query, compressed))
    latent = MLAParams(gain, eps, table, interleaved, expansion)
    return find_platform(platform).attend_latents(query, compressed, latent, cache, batch, scale)


def _full_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, owners: Tensor, platform: str,
    scale: float,
) -> Tensor:  # fmt: skip
    heads = map(_with_dense_heads, (query, key, value))
    return find_platform(platform).attend_within(*heads, positions, owners, scale)


def _cross_attention(
    query: Tensor, cache: Tensor, rows: Tensor, block_table: Tensor, platform: str, length: int,
    scale: float,
) -> Tensor:  # fmt: skip
    attend = find_platform(platform).attend_to_source
    return attend(_with_dense_heads(query), cache, rows, block_table, length, scale)


def _with_dense_heads(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _like_query(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def _like_attended_latents(query: Tensor, compressed: Tensor, *arguments: Any) -> Tensor:
    _, to_values = MLAParams(*arguments[: len(MLAParams._fields)]).up_projections(query)
    return query.new_empty((query.shape[0], *to_values.shape[:2]))


define_op(LATENT_ATTENTION, _latent_attention, _like_attended_latents, ("cache",))
define_op(ATTENTION, _attention, _like_query, ("cache",))
define_op(FULL_ATTENTION, _full_attention, _like_query)
define_op(CROSS_ATTENTION, _cross_attention, _like_query)

# One node in a trace, which passes can match, yet plain arithmetic to Inductor.
torch.library.define("stepgraph::rotate", torch.library.infer_schema(rotate, mutates_args=()))
torch.library.impl("stepgraph::rotate", "CompositeImplicitAutograd", rotate)
