"""The decorator that keeps a function out of compiled code and CUDA graphs."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch

from stepgraph.kernels.custom_op import define_op
from stepgraph.kernels.graph_breaks import breakable

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NAMESPACE = "stepgraph_eager"


def is_eager_op(name: str) -> bool:
    return name.startswith(f"{_NAMESPACE}::")


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a function out of CUDA graphs. Unlike `eager`, it is for code that is never compiled."""
    return breakable(f"{_NAMESPACE}::{function.__name__}", function)


@overload
def eager(function: _Function, /) -> _Function: ...
@overload
def eager(
    *, fake: Callable[..., Any] | None = None, mutates: Sequence[str] = ()
) -> Callable[[_Function], _Function]: ...
def eager(
    function: Any = None, /, *, fake: Callable[..., Any] | None = None, mutates: Sequence[str] = ()
) -> Any:
    """Run a function in Python on every step, even inside a compiled and captured one.

    Its arguments and result need type annotations: tensors, numbers and strings. It returns new
    tensors, and changes only the arguments named in `mutates`. `fake` takes the same arguments
    and returns empty tensors like its results; the default is one like the first argument.
    """
    if function is None:
        return functools.partial(eager, fake=fake, mutates=mutates)

    signature = inspect.signature(function, eval_str=True)
    name = re.sub(r"\W", "_", f"f_{function.__module__}_{function.__qualname__}")
    while hasattr(getattr(torch.ops, _NAMESPACE), name):  # already defined, as when a cell reruns
        name += "_"
    returns_nothing = signature.return_annotation is None
    if returns_nothing and not mutates:
        raise ValueError(f"{function.__name__} returns nothing, so name what it mutates")

    def like_first(first: torch.Tensor, *_: Any) -> torch.Tensor | None:
        return None if returns_nothing else first.new_empty(first.shape)

    @functools.wraps(function)
    def with_contiguous_results(*arguments: Any) -> Any:
        # Compiled code assumes the strides of the fake's results.
        return _contiguous(function(*arguments))

    # The schema has no defaults, or torch would leave out arguments that `fake` needs.
    required = [x.replace(default=x.empty) for x in signature.parameters.values()]
    with_contiguous_results.__signature__ = signature.replace(parameters=required)  # type: ignore[attr-defined]
    define_op(f"{_NAMESPACE}::{name}", with_contiguous_results, fake or like_first, tuple(mutates))
    op = getattr(getattr(torch.ops, _NAMESPACE), name)
    names = tuple(signature.parameters)
    defaults = {
        parameter.name: parameter.default
        for parameter in signature.parameters.values()
        if parameter.default is not parameter.empty
    }

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # An operation that splits the graph takes only positional arguments.
        remaining = names[len(arguments) :]
        for name in keywords:
            if name not in remaining:
                raise TypeError(f"{function.__name__}() got an unknown or repeated keyword {name}")
        given = defaults | keywords
        for name in remaining:
            if name not in given:
                raise TypeError(f"{function.__name__}() is missing the argument {name}")
        return op(*arguments, *[given[name] for name in remaining])

    return call


def _contiguous(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return type(result)(map(_contiguous, result))
    return result.contiguous() if isinstance(result, torch.Tensor) else result
