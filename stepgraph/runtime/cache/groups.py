"""Sorting a model's layers into cache groups by their specs. Each group has its own block table.

Every group has the same room in a block, so that one pool serves all: the n-th layers of the groups
share one tensor, and whichever group holds a block uses its part of each.
"""

from collections.abc import Sequence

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
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.cache.managers import (
    CacheManager,
    CrossAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from stepgraph.runtime.limits import Limits

_MAX_GROUPS = 8
"""Each costs the host a little time for every block."""
_NO_WINDOW = 0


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

    by_window = _by_window(self_attention, limits.max_model_len)
    reason = None
    if by_window.keys() - {_NO_WINDOW}:
        reason = single_group_reason or _obstacle_to_groups(by_window)
    if reason:
        by_window = {_NO_WINDOW: self_attention}

    managers = _make_groups(by_window, limits) or [FullAttentionManager(0, limits)]
    for index, layer in enumerate(cross_attention):
        layer.group = len(managers)
        layer.cache_index = index
    if cross_attention:
        spec = cross_attention[0].cache_spec
        assert isinstance(spec, CrossAttentionSpec)
        managers.append(CrossAttentionManager(len(managers), limits, spec.num_encoder_tokens))
    for layer in layers:
        if isinstance(layer, SparseCache):
            layer.block_size = limits.block_size
    return KVCacheConfig(limits, tuple(managers), hash_lookahead, reason)


def _by_window(layers: list[CachedLayer], max_model_len: int) -> dict[int, list[CachedLayer]]:
    by_window: dict[int, list[CachedLayer]] = {}
    for layer in layers:
        spec = layer.cache_spec
        if isinstance(spec, SlidingWindowSpec):
            window = spec.window if spec.window < max_model_len else _NO_WINDOW
        elif isinstance(spec, FullAttentionSpec | MLASpec | SparseAttentionSpec):
            window = _NO_WINDOW
        else:
            raise NotImplementedError(f"no cache manager is known for {spec}")
        by_window.setdefault(window, []).append(layer)
    return by_window


def _obstacle_to_groups(by_window: dict[int, list[CachedLayer]]) -> str | None:
    if len(by_window) > _MAX_GROUPS:
        return f"the model has more than {_MAX_GROUPS} window sizes"
    shapes = {layer.cache_spec.token_shape for layers in by_window.values() for layer in layers}
    if len(shapes) > 1:
        return "the layers' cache entries differ in shape"
    return None


def _make_groups(by_window: dict[int, list[CachedLayer]], limits: Limits) -> list[CacheManager]:
    managers: list[CacheManager] = []
    if not by_window:
        return managers
    group_size = _group_size([len(layers) for layers in by_window.values()])
    for window, layers in sorted(by_window.items()):
        for first in range(0, len(layers), group_size):
            group = len(managers)
            for index, layer in enumerate(layers[first : first + group_size]):
                layer.group = group
                layer.cache_index = index
            if window == _NO_WINDOW:
                managers.append(FullAttentionManager(group, limits))
            else:
                managers.append(SlidingWindowManager(group, limits, window))
    return managers


def _group_size(layer_counts: list[int]) -> int:
    """Layers in a group: the largest size that leaves the least of a block unused."""

    def num_groups(size: int) -> int:
        return sum(cdiv(count, size) for count in layer_counts)

    sizes = [size for size in range(sum(layer_counts), 0, -1) if num_groups(size) <= _MAX_GROUPS]
    return min(sizes, key=lambda size: size * num_groups(size))
