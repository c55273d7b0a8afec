"""What a trace depended on, as a record that a later process checks without tracing.

A record lists paths to objects, such as `pkg.ops.scale` or `model.norm.eps`, each with a
fingerprint of what was there. An entry of the cache is used only if every fingerprint still holds.
"""

import collections
import dataclasses
import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from stepgraph.compile import custom_ops
from stepgraph.compile.fingerprints import (
    Fingerprinter,
    Uncacheable,
    digest,
    functions_in,
    has_identity,
    is_library_file,
)
from stepgraph.compile.inputs import model_tensors, step_tensors
from stepgraph.kernels.batch import Batch
from stepgraph.torch_private import state
from stepgraph.torch_private.observer import Depth, Path, Reads, Step

_ROOT = -1
_ABSENT = object()


class Read(NamedTuple):
    """An object that the trace read: one step from an earlier read, or from `_ROOT`."""

    parent: int
    step: Step
    depth: Depth
    fingerprint: object


class Change(NamedTuple):
    """A read whose fingerprint no longer matches. The smallest `Change` is the nearest miss."""

    num_unchecked: int  # this read and those after it
    name: str


@dataclass(frozen=True)
class Dependencies:
    """Everything that one trace read, with fingerprints. It is pickled into the cache entry."""

    reads: list[Read]
    names: list[str | bytes]  # strings that the trace may have used as attributes or keys
    op_calls: list[custom_ops.OpCall]

    def digest(self) -> str:
        return digest(self)

    def first_change(self, model: nn.Module, tokens: Tensor, batch: Batch) -> Change | None:
        """The first dependency that differs in this process, or None if the entry is valid."""
        walk = _Walk(self.names, model, tokens, batch, state.function_modes())
        for index, (parent, step, depth, fingerprint) in enumerate(self.reads):
            try:
                changed = walk.visit(parent, step, depth) != fingerprint
            except Uncacheable:
                changed = True
            if changed:
                return Change(len(self.reads) - index, _names_of(self.reads[: index + 1])[-1])
        op = custom_ops.first_change(self.op_calls)
        return Change(0, op) if op else None

    def read_values(self) -> dict[str, str]:
        """What the trace read, by name, with each value as far as people can read it."""
        names = _names_of(self.reads)
        values: dict[str, str] = {}
        for name, read in zip(names, self.reads, strict=True):
            values.setdefault(name, _readable(read.fingerprint, names))
        values |= {call.name: f"#{digest(call.fingerprint)}" for call in self.op_calls}
        return dict(sorted(values.items()))


def record_dependencies(
    observed: Reads, graph: fx.GraphModule, model: nn.Module, tokens: Tensor, batch: Batch
) -> Dependencies:
    """Raises `Uncacheable` if the record would miss something."""
    if observed.unknown:
        raise Uncacheable(f"the trace depends on {observed.unknown[0]}, which cannot be checked")
    for function in observed.untraced_calls:
        # transformers marks its `is_*_available` functions as constant. Its version is in the key.
        if (function.__module__ or "").partition(".")[0] not in ("torch", "transformers"):
            raise Uncacheable(f"the result of {function.__qualname__} is assumed to be constant")
    op_calls = custom_ops.record_calls(graph)

    names = sorted(observed.names, key=repr)
    walk = _Walk(names, model, tokens, batch, observed.function_modes)
    paths = _with_scopes_resolved(observed, walk.locals)
    reads: list[Read] = []
    indices: dict[Path, int] = {(): _ROOT}
    for path in paths:
        for prefix in _prefixes(path):
            if prefix in indices:
                continue
            indices[prefix] = len(reads)
            parent = indices[prefix[:-1]]
            step = prefix[-1]
            depth = paths.get(prefix, Depth.SHALLOW)
            try:
                fingerprint = walk.visit(parent, step, depth)
            except Uncacheable as error:
                raise Uncacheable(f"the trace reads {_path_name(prefix)}, and {error}") from None
            reads.append(Read(parent, step, depth, fingerprint))

    for code in observed.code[1:]:  # the first is our own wrapper around the model
        if not walk.fingerprinter.covers(code) and not is_library_file(code.co_filename):
            raise Uncacheable(f"no name leads to {code.co_qualname}, of {code.co_filename}")
    return Dependencies(reads, names, op_calls)


class _Walk:
    """Follows a record's steps through this process, and owns the objects found so far."""

    def __init__(
        self,
        names: list[str | bytes],
        model: nn.Module,
        tokens: Tensor,
        batch: Batch,
        modes: list[Any],
    ) -> None:
        tensors = model_tensors(model) | step_tensors(tokens, batch)
        self.fingerprinter = Fingerprinter(names, {id(x): name for name, x in tensors.items()})
        self.locals = {"model": model, "tokens": tokens, "batch": batch, "function_modes": modes}
        self._values: list[Any] = []
        self._first_visits: dict[int, tuple[int, Depth]] = {}

    def visit(self, parent: int, step: Step, depth: Depth) -> object:
        """Take `step` from the object of read number `parent`, and fingerprint what it reaches."""
        owner = self.locals if parent == _ROOT else self._values[parent]
        value = _follow(owner, step)
        is_ordered_dict = type(value) is collections.OrderedDict
        if is_ordered_dict and value:
            value = state.without_handle_ids(owner, step[1], value)
        index = len(self._values)
        self._values.append(value)
        if value is _ABSENT:
            return None
        if is_ordered_dict and not value:
            return "{}"  # nearly half of a record is modules' empty tables of hooks
        if not has_identity(value):
            return self._describe(value, depth)
        # The trace also depends on which paths lead to the same object, as with tied weights.
        first, first_depth = self._first_visits.setdefault(id(value), (index, depth))
        if first != index and depth <= first_depth:
            return first
        return first, self._describe(value, depth)

    def _describe(self, value: Any, depth: Depth) -> object:
        try:
            return self.fingerprinter.describe(value, depth)
        except Uncacheable:
            raise
        except Exception as error:  # a user's object may raise anything
            raise Uncacheable(f"looking at it raised {error!r}") from error


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):  # without the side effects of a `defaultdict`
        return dict.get(container, key, _ABSENT)
    return container[key]


def _nth(items: Any, index: int) -> Any:
    return next(itertools.islice(items, index, None))


def _module(name: str) -> Any:
    """Import it if needed: `forward` may import a module itself, which a warm start skips."""
    return sys.modules.get(name) or importlib.import_module(name)


_STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "local": _item,
    "module": lambda _, name: _module(name),
    "attr": getattr,
    "generic attr": object.__getattribute__,
    "item": _item,
    "slice": lambda sequence, bounds: sequence[slice(*bounds)],
    "nth key": lambda x, index: _nth(dict.keys(x) if isinstance(x, dict) else x, index),
    "nth value": lambda mapping, index: _nth(dict.values(mapping), index),
    "type": lambda value, _: type(value),
    "call": lambda function, _: function(),
    "fields": lambda value, _: dataclasses.fields(value),
    "member": inspect.getattr_static,
    "function": lambda member, index: functions_in(member)[index],
}


def _follow(value: Any, step: Step) -> Any:
    """The object one step from `value`, or `_ABSENT` if there is none."""
    if value is _ABSENT:
        return _ABSENT
    kind, argument = step
    try:
        return _STEPS[kind](value, argument)
    except Exception:  # a user's property or module may raise anything
        return _ABSENT


def _prefixes(path: Path) -> Iterator[Path]:
    return (path[:length] for length in range(1, len(path) + 1))


def _with_scopes_resolved(observed: Reads, local: Mapping[str, Any]) -> dict[Path, Depth]:
    """The observed paths, with each ("scope", i) root replaced by a path from a real root.

    Globals that belong to no module are reached through the `__globals__` of one of their
    functions.
    """
    resolved = {path: depth for path, depth in observed.paths.items() if path[0][0] != "scope"}
    pending = {path: depth for path, depth in observed.paths.items() if path[0][0] == "scope"}
    while pending:
        routes: dict[int, Path] = {}
        for path, function in _functions_on(list(resolved), local):
            routes.setdefault(id(function.__globals__), (*path, ("attr", "__globals__")))
        reachable = [path for path in pending if id(observed.scopes[path[0][1]]) in routes]
        if not reachable:
            scope = observed.scopes[next(iter(pending))[0][1]]
            raise Uncacheable(f"no name leads to the globals of {scope.get('__name__', 'an exec')}")
        for path in reachable:
            route = routes[id(observed.scopes[path[0][1]])]
            depth = pending.pop(path)
            rooted = route + path[1:]
            resolved[rooted] = max(depth, resolved.get(rooted, depth))
    return resolved


def _functions_on(paths: list[Path], local: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """The functions that paths lead to, and then the methods of the objects on the way."""
    values: dict[Path, Any] = {(): local}
    for path in paths:
        for prefix in _prefixes(path):
            if prefix not in values:
                values[prefix] = _follow(values[prefix[:-1]], prefix[-1])
    del values[()]

    classes: dict[type, Path] = {}
    for path, value in values.items():
        for index, function in enumerate(functions_in(value)):
            yield (*path, ("function", index)), function
        if isinstance(value, type):
            classes.setdefault(value, path)
        else:
            classes.setdefault(type(value), (*path, ("type", None)))
    for cls, path in classes.items():
        for position, base in enumerate(cls.__mro__):
            base_path = (*path, ("attr", "__mro__"), ("item", position))
            for name, member in vars(base).items():
                for index, function in enumerate(functions_in(member)):
                    yield (*base_path, ("member", name), ("function", index)), function


def _names_of(reads: list[Read]) -> list[str]:
    paths: list[Path] = []
    for read in reads:
        paths.append((read.step,) if read.parent == _ROOT else (*paths[read.parent], read.step))
    return list(map(_path_name, paths))


def _readable(fingerprint: object, names: list[str]) -> str:
    """`_Walk.visit`'s result as text. Code and other objects appear as "#" and a digest."""
    match fingerprint:
        case None:
            return "absent"
        case str():
            return fingerprint
        case int():
            return f"the same as {names[fingerprint]}"
        case (int(), (_, _, (_, (tuple(shape), _, str(dtype), str(device)), bool()))):
            return f"a tensor {list(shape)} of {dtype.removeprefix('torch.')} on {device}"
        case (int(), description):
            return f"#{digest(description)}"
    return f"#{digest(fingerprint)}"


def _path_name(path: Path) -> str:
    """A path for messages, spelled roughly as a Python expression."""
    name = ""
    for kind, argument in path:
        if kind in ("local", "module"):
            name = argument
        elif kind in ("attr", "generic attr", "member"):
            name += f".{argument}"
        elif kind == "item" and name.endswith(("._modules", "._parameters", "._buffers")):
            name = f"{name.rpartition('.')[0]}.{argument}"
        elif kind == "item":
            name += f"[{argument!r}]"
        elif kind == "call":
            name += "()"
        elif kind in ("type", "fields"):
            name = f"{kind}({name})"
        elif kind != "function":
            name += f"[{kind} {argument}]"
    return name
