"""Pieces that leave Inductor nothing to fuse. They run as the Python that torch.fx writes for them.

Once the passes have run, the pieces of most dense models are such: our operations, and views. A
start that needs only these never imports Inductor, which takes seconds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from stepgraph import torch_private
from stepgraph.compile.passes.matching import is_tensor

_VIEWS = ("chunk", "flatten", "split", "unflatten", torch.flatten, torch.split, torch.unflatten)
_SIZE_CHECKS = ("aten::_assert_scalar", operator.eq, "size")
_DECOMPOSED = ("stepgraph::rotate", "stepgraph::zero_centered_rms_norm")  # arithmetic to Inductor


def needs_inductor(piece: fx.GraphModule) -> bool:
    return not all(map(_runs_as_it_is, piece.graph.nodes))


def load(source: str) -> Callable[..., Any]:
    """The function whose text is `source`, the `code` of a piece that needs no Inductor."""
    scope: dict[str, Any] = {"torch": torch}
    exec(compile(source, "<piece>", "exec"), scope)
    return scope["forward"].__get__(scope)  # it takes a `self`, which it does not read


def _runs_as_it_is(node: fx.Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op not in ("call_function", "call_method"):
        return False
    if not all(map(_is_literal, (*node.args, *node.kwargs.values()))):
        return False
    name = torch_private.op_name(node.target) or node.target
    if isinstance(name, str) and name.startswith("stepgraph::"):
        return name not in _DECOMPOSED
    if name is operator.getitem:
        return not is_tensor(node.args[0])
    if name in _SIZE_CHECKS:
        return not is_tensor(node)
    return name in _VIEWS or name in (F.embedding, torch.cat)


def _is_literal(argument: Any) -> bool:
    """Whether torch.fx can write it without a global name."""
    if isinstance(argument, list | tuple):
        return not hasattr(argument, "_fields") and all(map(_is_literal, argument))
    if type(argument) is float:
        return math.isfinite(argument)
    return isinstance(argument, fx.Node) or type(argument) in (int, bool, str, type(None))
