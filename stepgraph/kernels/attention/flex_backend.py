"""The FlexAttention backend. `flex.py` has its planning and its attention."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor

from stepgraph.kernels.attention.backend import AttentionBackend, wrap_in_pytorch
from stepgraph.kernels.attention.calls import AttentionCall
from stepgraph.kernels.attention.paged_reference import norm_and_rotate
from stepgraph.kernels.attention.work_lists import WorkLists
from stepgraph.kernels.platforms import Platform

if TYPE_CHECKING:
    from stepgraph.kernels.attention.flex import StepPlanner


class FlexWorkLists(WorkLists):
    """Also owns an engine's plan on the host. The platform still fills the unused device lists."""

    planner: "StepPlanner | None" = None


_work_lists: weakref.WeakValueDictionary[int, FlexWorkLists] = weakref.WeakValueDictionary()
"""Each engine's, by the address of its rows: an operation is given tensors, and no objects."""


class FlexBackend(AttentionBackend):
    """Plans on the host, and runs PyTorch's FlexAttention over keys gathered from the cache."""

    name = "flex"
    display_name = "FlexAttention"
    why_not_capturable = "FlexAttention reads lengths on the host"

    def make_work_lists(self, rows: Tensor, max_tokens: int, num_kv_heads: int) -> WorkLists:
        work_lists = FlexWorkLists(rows, max_tokens, num_kv_heads)
        _work_lists[rows.data_ptr()] = work_lists
        return work_lists

    def attend(self, platform: Platform, call: AttentionCall) -> Tensor:
        return _attend(platform, call)

    def attend_with_sinks(self, platform: Platform, call: AttentionCall) -> Tensor:
        return wrap_in_pytorch(_attend, platform, call)

    def attend_shared_kv(self, platform: Platform, call: AttentionCall) -> Tensor:
        return wrap_in_pytorch(_attend, platform, call)


def _attend(platform: Platform, call: AttentionCall) -> Tensor:
    from stepgraph.kernels.attention import flex  # imports the compiler

    cache = call.layer.cache
    batch = call.layer.as_batch()
    query = norm_and_rotate(call.query, call.rope.query_gain, call.rope, batch.positions)
    if call.key is not None and call.value is not None:
        key = norm_and_rotate(call.key, call.rope.key_gain, call.rope, batch.positions)
        platform.write_cache(key, call.value, cache, batch)

    work_lists = _work_lists.get(batch.rows.data_ptr())
    if work_lists is None:  # the model passed rows of its own
        planner = flex.StepPlanner()
    else:
        planner = work_lists.planner or flex.StepPlanner()
        work_lists.planner = planner
    groups = planner.groups(batch.rows, call.scoring.window)
    return flex.attend(query, cache, batch.block_table, groups, call.scoring, call.sinks)
