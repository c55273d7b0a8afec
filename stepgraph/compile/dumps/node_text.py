"""A call in a traced graph as a short line of text."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from stepgraph import torch_private
from stepgraph.compile.passes.matching import operation_name

_UNSET = ("None", "''", "False", "[]", "'unquantized'")
"""Our operations take all their options by position. These values turn an option off."""


class _Name(str):
    __repr__ = str.__str__


def node_text(node: fx.Node, arguments: Any, input_names: Mapping[fx.Node, str]) -> str:
    """`arguments` are the `args` and `kwargs` that it has, or had before a pass."""
    args, kwargs = fx.map_arg(arguments, lambda x: _Name(input_names.get(x, x.name)))
    name = operation_name(node)
    if name == "getitem":
        return f"{node.name} = {args[0]!r}[{args[1]!r}]"
    if name.startswith("stepgraph::"):
        named = dict(zip(torch_private.op_argument_names(name), args, strict=False)) | kwargs
        args = ()
        kwargs = {key: x for key, x in named.items() if not _is_omitted(key, x)}
    shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"{node.name} = {name}({', '.join(shown)})"


def _is_omitted(name: str, value: Any) -> bool:
    if name.startswith("layer_") or name.endswith("platform"):  # the step's tables, and the cache
        return True
    is_neutral = value == (1.0 if name.endswith("factor") else 0.0) and type(value) is float
    return is_neutral or repr(value) in _UNSET
