"""Sorting a model's layers into cache groups by their specs. Each group has its own block table.

Every group has the same room in a block, so that one pool serves all: the n-th layers of the groups
share one tensor, and whichever group holds a block uses its part of each. Where entries
differ in size, a tensor is as large as the largest needs, and holds several of the smaller layers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stepgraph.kernels.attention.cache_spec import (
    CrossAttentionSpec,
    FullAttentionSpec,
    MLASpec,
    SlidingWindowSpec,
    SparseAttentionSpec,
)
from stepgraph.kernels.host_math import cdiv
from stepgraph.models.layers.attention import CachedLayer
from stepgraph.models.layers.sparse_attention import SparseCache
from stepgraph.runtime.cache.config import CacheView, KVCacheConfig
from stepgraph.runtime.cache.managers import (
    CacheManager,
    CrossAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from stepgraph.runtime.limits import Limits

_MAX_GROUPS = 8
"""Each costs the host a little time for every block."""
_MAX_GROUPS_OF_UNEQUAL_ENTRIES = 24
"""Gemma 4's full layers take as little as a twentieth of its sliding ones' room."""
_NO_WINDOW = 0


class _Kind(NamedTuple):
    """What the layers of a group have in common, in a model with sliding windows."""

    window: int
    block_shape: tuple[int, int, int, int]


class _Group(NamedTuple):
    manager: CacheManager
    views: dict[CachedLayer, CacheView]
    block_stride: int = 1


def assign_groups(
    layers: Sequence[CachedLayer],
    limits: Limits,
    hash_lookahead: int = 0,
    single_group_reason: str | None = None,
) -> KVCacheConfig:
    """Give each layer its `group` and `cache_index`. Cross-attention's group comes last.

    A feature that needs one block table for all self-attention gives `single_group_reason`.
    """
    cross_attention = [x for x in layers if isinstance(x.cache_spec, CrossAttentionSpec)]
    self_attention = [x for x in layers if x not in cross_attention]

    by_kind = _by_kind(self_attention, limits)
    has_window = any(kind.window != _NO_WINDOW for kind in by_kind)
    reason = (single_group_reason or _obstacle_to_groups(by_kind)) if has_window else None
    if has_window and not reason:
        groups = _make_groups(by_kind, limits)
    else:
        groups = [_Group(FullAttentionManager(0, limits), _own_tensors(self_attention, limits))]
    if cross_attention:
        spec = cross_attention[0].cache_spec
        assert isinstance(spec, CrossAttentionSpec)
        manager = CrossAttentionManager(len(groups), limits, spec.max_encoder_tokens)
        groups.append(_Group(manager, _own_tensors(cross_attention, limits)))

    cache_indices: dict[CacheView, int] = {}
    for group in groups:
        for layer, view in group.views.items():
            layer.group = group.manager.group
            layer.cache_index = cache_indices.setdefault(view, len(cache_indices))
    for layer in layers:
        if isinstance(layer, SparseCache):
            layer.block_size = limits.block_size
    strides = tuple(group.block_stride for group in groups)
    return KVCacheConfig(
        limits,
        managers=tuple(group.manager for group in groups),
        hash_lookahead=hash_lookahead,
        single_group_reason=reason,
        views=tuple(cache_indices),
        block_strides=strides if max(strides) > 1 else (),
    )


def _by_kind(layers: list[CachedLayer], limits: Limits) -> dict[_Kind, list[CachedLayer]]:
    by_kind: dict[_Kind, list[CachedLayer]] = {}
    for layer in layers:
        spec = layer.cache_spec
        if isinstance(spec, SlidingWindowSpec):
            window = spec.window if spec.window < limits.max_model_len else _NO_WINDOW
        elif isinstance(spec, FullAttentionSpec | MLASpec | SparseAttentionSpec):
            window = _NO_WINDOW
        else:
            raise NotImplementedError(f"no cache manager is known for {spec}")
        by_kind.setdefault(_Kind(window, spec.block_shape(limits.block_size)), []).append(layer)
    return by_kind


def _obstacle_to_groups(by_kind: dict[_Kind, list[CachedLayer]]) -> str | None:
    if len(by_kind) > _MAX_GROUPS:
        return f"the model has more than {_MAX_GROUPS} window sizes and shapes of cache entries"
    sizes = [math.prod(kind.block_shape) for kind in by_kind]
    if any(max(sizes) % size for size in sizes):
        return "the size of a layer's cache entry does not divide that of the largest"
    return None


def _own_tensors(layers: list[CachedLayer], limits: Limits) -> dict[CachedLayer, CacheView]:
    return {
        layer: CacheView(index, layer.cache_spec.block_shape(limits.block_size))
        for index, layer in enumerate(layers)
    }


def _make_groups(by_kind: dict[_Kind, list[CachedLayer]], limits: Limits) -> list[_Group]:
    largest = max(math.prod(kind.block_shape) for kind in by_kind)
    strides = {kind: largest // math.prod(kind.block_shape) for kind in by_kind}
    counts = {kind: cdiv(len(layers), strides[kind]) for kind, layers in by_kind.items()}
    max_groups = _MAX_GROUPS if max(strides.values()) == 1 else _MAX_GROUPS_OF_UNEQUAL_ENTRIES
    num_tensors = _group_size(counts, max_groups)
    groups: list[_Group] = []
    for kind, layers in sorted(by_kind.items()):
        stride = strides[kind]
        num_layers = num_tensors * stride
        for first in range(0, len(layers), num_layers):
            views = {
                layer: CacheView(index // stride, kind.block_shape, stride, index % stride)
                for index, layer in enumerate(layers[first : first + num_layers])
            }
            manager = FullAttentionManager(len(groups), limits)
            if kind.window != _NO_WINDOW:
                manager = SlidingWindowManager(len(groups), limits, kind.window)
            groups.append(_Group(manager, views, stride))
    return groups


def _group_size(tensor_counts: dict[_Kind, int], max_groups: int) -> int:
    """Tensors in a group: the largest size that leaves the least of a block unused.

    On a tie the groups without a window decide, since they hold most of a long sequence's blocks.
    """
    counts = list(tensor_counts.values())
    full_counts = [count for kind, count in tensor_counts.items() if kind.window == _NO_WINDOW]

    def num_groups(size: int, counts: list[int]) -> int:
        return sum(cdiv(count, size) for count in counts)

    sizes = [size for size in range(sum(counts), 0, -1) if num_groups(size, counts) <= max_groups]
    return min(sizes, key=lambda x: (x * num_groups(x, counts), x * num_groups(x, full_counts)))
