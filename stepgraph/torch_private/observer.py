"""What Dynamo reads while it traces: its guards, the code that it runs and the values it loads.

Guards alone are not enough. Dynamo sets none on a method, or on a key that a dict lacks, as in
`os.environ.get("SCALE", "1")`. Such values do go through its stack, so the stack is watched too.
"""

import builtins
import contextlib
import enum
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from stepgraph.torch_private import state

Step = tuple[str, Any]
Path = tuple[Step, ...]
"""How to reach an object: a root, such as ("module", "os"), then steps, such as ("attr", "sep")."""


class Depth(enum.IntEnum):
    """How much of an object the trace depends on, beyond the parts that have paths of their own."""

    SHALLOW = 0  # its type, its length, and which of the looked-up names it has
    KEYS = 1  # all of its keys too
    VALUE = 2  # its whole contents


@dataclass
class Reads:
    """One trace's reads, in the order that they were first made."""

    paths: dict[Path, Depth] = field(default_factory=dict)
    names: set[str | bytes] = field(default_factory=set)
    """Every string that may have been looked up, as an attribute or as a key."""
    code: list[types.CodeType] = field(default_factory=list)
    scopes: list[dict[str, Any]] = field(default_factory=list)
    """Globals that belong to no module, as after `exec`. The root ("scope", i) is one of them."""
    function_modes: list[Any] = field(default_factory=list)
    """The `TorchFunctionMode`s that were active, which Dynamo suspends while it traces."""
    untraced_calls: list[Callable[..., Any]] = field(default_factory=list)
    """Functions that Dynamo ran without looking inside, to keep their results as constants."""
    unknown: list[str] = field(default_factory=list)
    """What the trace depends on and no path leads to."""


_KEYS_GUARDS = {"DICT_KEYS_MATCH", "DICT_VERSION", "MAPPING_KEYS_CHECK", "SEQUENCE_LENGTH"}
_SHALLOW_GUARDS = {
    "BOOL_MATCH",
    "COW_TENSOR_MATCH",
    "DICT_CONTAINS",
    "DICT_NOT_CONTAINS",
    "DUPLICATE_INPUT",
    "EMPTY_NN_MODULE_HOOKS_DICT",
    "HASATTR",
    "NONE_MATCH",
    "NOT_NONE_MATCH",
    "NOT_PRESENT_IN_GENERIC_DICT",
    "SET_CONTAINS",
    "SET_NOT_CONTAINS",
    "TENSOR_MATCH",
    "TYPE_MATCH",
    "WEAKREF_ALIVE",
}
"""Any other guard, a future one included, is taken to depend on the whole value."""

_STATE_SOURCES = {"CurrentStreamSource", "GlobalStateSource", "ShapeEnvSource"}
"""Their guards are skipped: the cache key covers torch's global state, `check_sizes` the sizes."""
_DERIVED_SOURCES = {
    "CallMethodItemSource",
    "ConvertIntSource",
    "DynamicScalarSource",
    "FloatTensorSource",
    "IndexedSource",
    "NegateSource",
    "NNModuleSource",
    "NumpyTensorSource",
    "SkipGuardSource",
    "TensorPropertySource",
    "UnwrapCollectiveTensorSource",
}
"""They wrap or convert their base, whose description therefore covers them."""
_FIXED_STEPS: dict[str, Path] = {
    "ClosureSource": (("attr", "__closure__"),),
    "CodeSource": (("attr", "__code__"),),
    "ContextVarGetSource": (("attr", "get"), ("call", None)),
    "DataclassFieldsSource": (("fields", None),),
    "GradSource": (("attr", "grad"),),
    "NamedTupleFieldsSource": (("attr", "_fields"),),
    "TypeDictSource": (("attr", "__dict__"),),
    "TypeMROSource": (("attr", "__mro__"),),
    "TypeSource": (("type", None),),
    "WeakRefCallSource": (("call", None),),
}


class Observer:
    """Owns what passed through Dynamo's interpreter during `observing`."""

    def __init__(self) -> None:
        self.loads: list[tuple[Any, Any]] = []  # a frame, and a value that it pushed
        self.untraced_calls: list[Callable[..., Any]] = []
        self._function_modes = state.function_modes()

    def reads(self) -> Reads:
        """Call this from the backend: Dynamo drops its guards when that returns."""
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output = InstructionTranslator.current_tx().output
        loads = [(frame, value) for frame, value in self.loads if frame.output is output]
        collector = _Collector(output)
        for frame in dict.fromkeys(frame for frame, _ in loads):
            collector.add_frame(frame)
        for _, value in loads:
            collector.add_value(value)
        for guard in list(output.guards):
            collector.add_guard(guard)
        collector.reads.function_modes += self._function_modes
        collector.reads.untraced_calls += self.untraced_calls
        if output.random_calls:
            collector.reads.unknown.append("Python's random numbers")
        return collector.reads


@contextlib.contextmanager
def observing() -> Iterator[Observer]:
    """Patch Dynamo to report the values that it loads and the functions that it does not trace."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import functions

    observer = Observer()
    push = InstructionTranslatorBase.push
    invoke = functions.invoke_and_store_as_constant

    def observed_push(frame: Any, value: Any) -> None:
        observer.loads.append((frame, value))
        push(frame, value)

    def observed_invoke(frame: Any, function: Any, *arguments: Any) -> Any:
        observer.untraced_calls.append(function)
        return invoke(frame, function, *arguments)

    with (
        mock.patch.object(InstructionTranslatorBase, "push", observed_push),
        mock.patch.object(functions, "invoke_and_store_as_constant", observed_invoke),
    ):
        try:
            yield observer
        finally:
            observer.loads.clear()  # they hold the model's weights


class _Collector:
    """Turns Dynamo's frames, values and guards into `Reads`."""

    def __init__(self, output: Any) -> None:
        self.reads = Reads()
        self._output = output
        self._paths: dict[int, tuple[Any, list[Path]]] = {}
        self._roots_by_name: dict[str | None, list[Path]] = {}

    def add_frame(self, frame: Any) -> None:
        code = frame.f_code
        self.reads.code.append(code)
        self.reads.names.update(code.co_names, [code.co_name])
        roots = self._roots_by_name.setdefault(frame.f_globals.get("__name__"), [])
        root = self._root_of(frame.f_globals)
        if root not in roots:
            roots.append(root)

    def add_value(self, tracker: Any) -> None:
        from torch._dynamo import variables

        if tracker is None:
            return
        # Asking a lazy value for more than its source would add guards to the trace.
        paths = self._paths_to(vars(tracker).get("source"))
        for path in paths:
            self._add(path, Depth.SHALLOW)
        if not tracker.is_realized():
            return
        tracker = tracker.unwrap()
        if issubclass(type(tracker), variables.ConstantVariable):
            self._add_name(tracker.value)
        # Dynamo folds the result of a function such as `get_rank` to a constant, with no guard.
        is_function = issubclass(type(tracker), variables.TorchInGraphFunctionVariable)
        if is_function and tracker.value in variables.torch.constant_fold_functions:
            for path in paths:
                self._add((*path, ("call", None)), Depth.SHALLOW)

    def add_guard(self, guard: Any) -> None:
        source = guard.originating_source
        root = source
        while hasattr(root, "base"):
            root = root.base
        if type(root).__name__ in _STATE_SOURCES:
            return
        kind = guard.create_fn_name()
        keywords = getattr(guard.create_fn, "keywords", {})
        paths = self._paths_to(source)
        if not paths:
            self.reads.unknown.append(guard.name)
        depth = Depth.VALUE
        if kind in _KEYS_GUARDS:
            depth = Depth.KEYS
        elif kind in _SHALLOW_GUARDS:
            depth = Depth.SHALLOW
        for path in paths:
            self._add(path, depth)
            if kind == "HASATTR" and "attr" in keywords:
                self._add((*path, ("attr", keywords["attr"])), Depth.SHALLOW)
        for path in self._paths_to(keywords.get("source_b")):
            self._add(path, Depth.SHALLOW)
        self._add_name(keywords.get("attr"))
        self._add_name(keywords.get("key"))

    def _add(self, path: Path, depth: Depth) -> None:
        if path[0][0] == "module" and path[0][1].startswith("torch._dynamo.polyfills"):
            return  # a part of the tracer, which a warm start may not have imported
        self.reads.paths[path] = max(depth, self.reads.paths.get(path, depth))

    def _add_name(self, value: Any) -> None:
        if type(value) in (str, bytes):
            self.reads.names.add(value)

    def _paths_to(self, source: Any) -> list[Path]:
        """The paths of a Dynamo source: none if unreachable, several if scopes share a name."""
        if source is None:
            return []
        if id(source) not in self._paths:
            self._paths[id(source)] = (source, self._translate(source))
        return self._paths[id(source)][1]

    def _translate(self, source: Any) -> list[Path]:
        kinds = [cls.__name__ for cls in type(source).__mro__]
        if "LocalSource" in kinds:
            return [(("local", source.local_name),)]
        if "GlobalSource" in kinds:
            return self._global(source.global_name)
        if "ImportSource" in kinds:
            return [(("module", source.module_name.partition(".")[0]),)]
        if "TorchFunctionModeStackSource" in kinds:
            return [(("local", "function_modes"), ("item", source.ind))]
        steps = _steps(source, kinds)
        if steps is None:
            return []
        paths = [path + steps for path in self._paths_to(source.base)]
        if "AttrSource" in kinds and type(source.base).__name__ == "GlobalSource":
            # Dynamo takes a function's globals for those of the module that they are named after.
            module = self._output.import_sources.get(source.base.global_name)
            roots = self._roots_by_name.get(module, []) if module else []
            scopes = [root for root in roots if root[0][0] == "scope"]
            if scopes and scopes == roots:
                paths = []
            paths += [(*root, ("item", source.member)) for root in scopes]
        return paths

    def _global(self, name: str) -> list[Path]:
        scope = self._output.global_scope
        if name in self._output.import_sources:
            module = self._output.import_sources[name]
            roots = self._roots_by_name.get(module, [])
            own: Path = (("module", module),)
            return [own] if own in roots or not roots else roots
        if name not in self._output.installed_globals:
            return [(*self._root_of(scope), ("attr", name))] if name in scope else []
        if isinstance(scope.get(name), types.ModuleType):
            return [(("module", scope[name].__name__),)]
        if scope.get(name) is vars(builtins):
            return [(("module", "builtins"), ("attr", "__dict__"))]
        if name.startswith("___unnamed_scope"):
            return [self._root_of(scope[name])]
        return []

    def _root_of(self, scope: dict[str, Any]) -> Path:
        name = scope.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is scope:
            return (("module", name),)
        for index, known in enumerate(self.reads.scopes):
            if known is scope:
                return (("scope", index),)
        self.reads.scopes.append(scope)
        return (("scope", len(self.reads.scopes) - 1),)


def _steps(source: Any, kinds: list[str]) -> Path | None:
    """The steps from a source's base to the source. None for a kind that we cannot follow."""
    if _DERIVED_SOURCES.intersection(kinds):
        return ()
    for kind in kinds:
        if kind in _FIXED_STEPS:
            return _FIXED_STEPS[kind]
    if "AttrSource" in kinds:
        return (("attr", source.member),)
    if "GenericAttrSource" in kinds:
        return (("generic attr", source.member),)
    if "DefaultsSource" in kinds:
        return (("attr", source.field), ("item", source.idx_key))
    if "ConstDictKeySource" in kinds or "NonSerializableSetGetItemSource" in kinds:
        return (("nth key", source.index),)
    if "DictGetItemSource" in kinds or "DictSubclassGetItemSource" in kinds:
        if type(source.index).__name__ == "ConstDictKeySource":
            return (("nth value", source.index.index),)
        return (("item", source.index),) if _is_literal(source.index) else None
    if "GetItemSource" in kinds and "TupleIteratorGetItemSource" not in kinds:
        if source.index_is_slice:
            bounds = source.unpack_slice()
            return (("slice", (bounds.start, bounds.stop, bounds.step)),)
        return (("item", source.index),) if _is_literal(source.index) else None
    return None


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return key is None or type(key) in (bool, int, float, str, bytes, torch.dtype, torch.device)
