"""Sorting a model's attention layers into cache groups, each with a block table of its own.

Every group has the same room in a block, so that one pool serves all: the n-th layers of the groups
share one tensor, and whichever group holds a block uses its part of each.
"""

from collections.abc import Sequence

from stepgraph.models.layers.attention import CachedLayer, CrossAttention

_MAX_GROUPS = 8
"""Each costs the host a little time for every block."""


def assign_groups(
    layers: Sequence[CachedLayer], max_model_len: int, keep_all: bool = False
) -> tuple[int, ...]:
    """Give each layer its `group` and `cache_index`, and return the groups' windows.

    With `keep_all` there is one group, which frees no block that has left a window.
    Cross-attention's group has no window, and comes after those that are returned.
    """
    cross_attention = [layer for layer in layers if isinstance(layer, CrossAttention)]
    self_attention = [layer for layer in layers if layer not in cross_attention]
    windows = _assign(self_attention, max_model_len, keep_all) if self_attention else (0,)
    for index, layer in enumerate(cross_attention):
        layer.group, layer.cache_index = len(windows), index
    return windows


def encoder_length(layers: Sequence[CachedLayer]) -> int:
    return max((x.length for x in layers if isinstance(x, CrossAttention)), default=0)


def _assign(layers: Sequence[CachedLayer], max_model_len: int, keep_all: bool) -> tuple[int, ...]:
    kinds: dict[int, list[CachedLayer]] = {}
    for layer in layers:
        kinds.setdefault(layer.window if layer.window < max_model_len else 0, []).append(layer)
    if keep_all or len(kinds) > _MAX_GROUPS or len({layer.cached_shape for layer in layers}) > 1:
        kinds = {0: list(layers)}

    def groups_at(size: int) -> int:
        return sum(-(-len(kind) // size) for kind in kinds.values())

    sizes = (size for size in range(len(layers), 0, -1) if groups_at(size) <= _MAX_GROUPS)
    size = min(sizes, key=lambda size: size * groups_at(size))  # the least padding
    windows: list[int] = []
    for window, kind in sorted(kinds.items()):
        for index, layer in enumerate(kind):
            layer.group, layer.cache_index = len(windows) + index // size, index % size
        windows += [window] * -(-len(kind) // size)
    return tuple(windows)
