"""An operation's schema, packing and unpacking all follow from one declaration."""

import torch

from stepgraph.kernels.linear.ops import Epilogue, ProjectCall, WeightArguments
from stepgraph.kernels.linear.projection_reference import Norm
from stepgraph.kernels.moe.ops import RouteCall
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.op_arguments import pack, unpack

PROJECT = ProjectCall(
    x="x",
    weight=WeightArguments("int4", "data", "scales", "zeros", "order"),
    epilogue=Epilogue("bias", "silu", gated=True, factor=0.5),
    platform="torch",
    norm=Norm("rms", "norm weight", None, 1e-6),
)


def test_each_packed_value_has_its_own_name_in_the_schema():
    names = [x.name for x in torch.ops.stepgraph.project.default._schema.arguments]
    by_name = dict(zip(names, pack(PROJECT), strict=True))
    assert by_name["weight_format"] == "int4"
    assert by_name["weight_zeros"] == "zeros"
    assert by_name["epilogue_factor"] == 0.5
    assert by_name["norm_eps"] == 1e-6


def test_unpacking_restores_the_groups():
    unpacked = unpack(ProjectCall, pack(PROJECT))
    assert unpacked == PROJECT
    assert unpacked.weight.order == "order"


def test_a_list_is_one_argument():
    route = RouteCall("logits", None, "slots", Routing(2), "torch", run_after=["a", "b"])
    assert ["a", "b"] in pack(route)
    assert unpack(RouteCall, pack(route)) == route
