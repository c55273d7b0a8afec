"""The operation of a grouped linear layer."""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.linear.ops import Epilogue, WeightArguments
from stepgraph.kernels.linear.quantize_reference import PER_BLOCK, PER_GROUP, SCALE_BLOCK
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform

PROJECT_GROUPS = "stepgraph::project_groups"


class ProjectGroupsCall(NamedTuple):
    """`grouped_linear_reference.py` has the math."""

    x: Tensor  # [num_tokens, num_groups, in_features]
    weight: WeightArguments  # [num_groups * rows of a group, in_features]
    group_ids: Tensor  # [num_groups] int32: 0, 1, ...
    platform: str


def _project_groups(call: ProjectGroupsCall) -> Tensor:
    num_groups = len(call.group_ids)
    projection = call.weight.to_projection(Epilogue())
    *by_row, order = projection.weight
    stacked = [None if x is None else x.unflatten(0, (num_groups, -1)) for x in by_row]
    stacked.append(None if order is None else order.repeat(num_groups, 1))
    weight = tuple.__new__(type(projection.weight), stacked)
    projection = projection._replace(weight=weight)
    if projection.input_scheme == PER_BLOCK and weight.num_rows % SCALE_BLOCK:
        projection = projection._replace(input_scheme=PER_GROUP)  # a group starts within a block
    platform = find_platform(call.platform)
    return platform.project_groups(call.x.contiguous(), projection, call.group_ids)


def _like_result(call: ProjectGroupsCall) -> Tensor:
    assert call.weight.data is not None
    return call.x.new_empty((call.x.shape[0], call.weight.data.shape[0]))


define_named_op(PROJECT_GROUPS, ProjectGroupsCall, _project_groups, _like_result)
