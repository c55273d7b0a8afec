"""Fusing across the residual stream. It works on what `fuse_projections` and `fuse_norms` make."""

import operator
from typing import Any

import torch
from torch import fx

from stepgraph.compile.passes.fusion import MUTATED, NotFused, Pass, Rewrite
from stepgraph.compile.passes.matching import (
    calls,
    erase,
    example,
    is_tensor,
    like_terms,
    named_arguments,
    names_of,
    norm_call,
    nothing_mutates,
    only_user,
    replace,
)
from stepgraph.compile.passes.projections import norm_arguments
from stepgraph.kernels.linear.ops import (
    NO_WEIGHT,
    PROJECT,
    AddAndProjectCall,
    Epilogue,
    ProjectCall,
)
from stepgraph.kernels.op_arguments import pack


def _adds_tensors(node: fx.Node) -> bool:
    is_addition = calls(node, operator.add, operator.iadd, torch.add, "add", "add_")
    return is_addition and sum(map(is_tensor, node.args)) == 2


def _fuse(addition: fx.Node, platform: str) -> Rewrite:
    if calls(addition, operator.iadd, "add_"):
        raise NotFused("the addition works in place; write `x = x + ...`")
    terms = like_terms(addition)
    if not terms:
        raise NotFused("it is no plain sum of two tensors of one shape, layout and dtype")
    # Nodes compare by their position: take the last such projection and the first such norm.
    into = max(filter(_can_add_residual, terms), default=None)
    if into is None:
        raise NotFused(
            f"the terms come from {names_of(terms)}, and one must come straight from a fused "
            "projection that has no norm, no activation and no other reader"
        )
    onward = min(filter(_starts_with_norm, addition.users), default=None)
    if onward is None:
        raise NotFused(f"the sum is read by {names_of(addition.users)}, and not by a norm")
    if not nothing_mutates(into, onward):
        raise NotFused(MUTATED)

    residual: Any = terms[1] if terms[0] is into else terms[0]
    into_call = named_arguments(into, ProjectCall)
    onward_call = _as_normed_projection(onward, platform)
    call = AddAndProjectCall(
        x=into_call.x,
        into=into_call.weight,
        into_epilogue=into_call.epilogue,
        residual=residual,
        norm=onward_call.norm,
        onward=onward_call.weight,
        onward_epilogue=onward_call.epilogue,
        platform=onward_call.platform,
    )
    graph = addition.graph
    with graph.inserting_before(addition):
        fused = graph.call_function(torch.ops.stepgraph.add_and_project, pack(call))
        fused.meta["example_value"] = (example(addition), example(onward))
        results = [graph.call_function(operator.getitem, (fused, index)) for index in range(2)]
    replace(addition, results[0])
    replace(onward, results[1])
    return Rewrite([fused, *results], erase(onward, addition, into))


def _can_add_residual(node: fx.Node) -> bool:
    """Whether it is a projection with one user, and without a norm or an activation."""
    if not calls(node, PROJECT) or only_user(node) is None:
        return False
    call = named_arguments(node, ProjectCall)
    return not call.norm.kind and not call.epilogue.activation


def _starts_with_norm(node: fx.Node) -> bool:
    """Whether it is a norm, or a projection that has one fused in."""
    if calls(node, PROJECT):
        return bool(named_arguments(node, ProjectCall).norm.kind)
    return norm_call(node) is not None


def _as_normed_projection(node: fx.Node, platform: str) -> ProjectCall:
    """For a node that starts with a norm. A norm alone counts as a projection without a weight."""
    norm: Any = norm_call(node)
    if norm is None:
        return named_arguments(node, ProjectCall)
    return ProjectCall(norm.x, NO_WEIGHT, Epilogue(), platform, norm_arguments(norm, platform))


FUSE_RESIDUALS = Pass(
    "a projection, its addition to the residual stream, and the norm and projection after that",
    _adds_tensors,
    _fuse,
)
