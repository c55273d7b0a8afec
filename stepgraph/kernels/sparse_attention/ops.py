"""The sparse attention operations of a traced model. `calls.py` names their arguments."""

import torch
from torch import Tensor

from stepgraph.kernels.attention.ops import with_dense_heads
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform
from stepgraph.kernels.sparse_attention.calls import (
    CompressCall,
    SelectCall,
    SparseAttentionCall,
    SparseMLACall,
    StoreCall,
)

STORE_ENTRIES = "stepgraph::store_entries"
COMPRESS = "stepgraph::compress"
SELECT_ENTRIES = "stepgraph::select_entries"
SPARSE_ATTENTION = "stepgraph::sparse_attention"
SPARSE_MLA = "stepgraph::sparse_mla"
SPARSE_OPS = (STORE_ENTRIES, COMPRESS, SELECT_ENTRIES, SPARSE_ATTENTION, SPARSE_MLA)


def _store_entries(call: StoreCall) -> None:
    find_platform(call.platform).store_entries(with_dense_heads(call.x), call.entries, call.tokens)


def _compress(call: CompressCall) -> None:
    find_platform(call.platform).compress(
        with_dense_heads(call.x), call.compression, call.window, call.entries, call.tokens
    )


def _select_entries(call: SelectCall) -> Tensor:
    return find_platform(call.platform).select_entries(
        with_dense_heads(call.query),
        with_dense_heads(call.head_weights),
        call.table,
        call.keys,
        call.tokens,
        call.top_k,
    )


def _sparse_attention(call: SparseAttentionCall) -> Tensor:
    return find_platform(call.platform).attend_sparse(
        with_dense_heads(call.query),
        with_dense_heads(call.kv),
        call.params,
        call.window,
        call.entries,
        call.selected,
        call.tokens,
    )


def _sparse_mla(call: SparseMLACall) -> Tensor:
    layer = call.layer
    return find_platform(layer.platform).attend_sparse_latents(
        with_dense_heads(call.query),
        with_dense_heads(call.compressed),
        call.mla,
        call.selected,
        layer.cache,
        layer.as_batch(),
        call.scale,
    )


def _no_result(call: StoreCall | CompressCall) -> None:
    pass


def _like_selection(call: SelectCall) -> Tensor:
    return call.query.new_empty((call.query.shape[0], call.top_k), dtype=torch.int32)


def _like_query(call: SparseAttentionCall) -> Tensor:
    return call.query.new_empty(call.query.shape)


def _like_mla_output(call: SparseMLACall) -> Tensor:
    _, w_uv = call.mla.up_projections(call.query)
    return call.query.new_empty((call.query.shape[0], *w_uv.shape[:2]))


_STATE = ("entries_cache", "window_ring")
define_named_op(STORE_ENTRIES, StoreCall, _store_entries, _no_result, mutates=("entries_cache",))
define_named_op(COMPRESS, CompressCall, _compress, _no_result, mutates=_STATE)
define_named_op(SELECT_ENTRIES, SelectCall, _select_entries, _like_selection)
define_named_op(SPARSE_ATTENTION, SparseAttentionCall, _sparse_attention, _like_query, _STATE)
define_named_op(SPARSE_MLA, SparseMLACall, _sparse_mla, _like_mla_output, mutates=("layer_cache",))
