"""Registering an operation that appears by name in a traced model."""

from collections.abc import Callable
from typing import Any

import torch

from stepgraph.kernels.graph_breaks import breakable


def define_op(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: tuple[str, ...] = (),
) -> None:
    """Register an operation that the compiler does not look into. `fake` gives its shapes.

    `torch.library.custom_op` does the same, but imports Dynamo and triples the cost of a call.
    """
    schema = torch.library.infer_schema(function, mutates_args=mutates)
    torch.library.define(name, schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(name, "CompositeExplicitAutograd", breakable(name, function))
    torch.library.register_fake(name, fake)
