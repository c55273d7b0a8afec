"""The operation of a grouped linear layer."""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.linear.ops import Epilogue, WeightArguments
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform

PROJECT_GROUPS = "stepgraph::project_groups"


class ProjectGroupsCall(NamedTuple):
    """`grouped_reference.py` has the math."""

    x: Tensor  # [num_tokens, num_groups, in_features]
    weight: WeightArguments  # [num_groups * rows of a group, in_features]
    platform: str


def _project_groups(call: ProjectGroupsCall) -> Tensor:
    weight = call.weight.to_projection(Epilogue()).weight
    return find_platform(call.platform).project_groups(call.x.contiguous(), weight)


def _like_result(call: ProjectGroupsCall) -> Tensor:
    assert call.weight.data is not None
    return call.x.new_empty((call.x.shape[0], call.weight.data.shape[0]))


define_named_op(PROJECT_GROUPS, ProjectGroupsCall, _project_groups, _like_result)
