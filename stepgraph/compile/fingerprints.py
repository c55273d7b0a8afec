"""Describing live Python objects as plain data that is the same in every process."""

import collections
import dataclasses
import enum
import functools
import hashlib
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepgraph import torch_private
from stepgraph.torch_private.observer import Depth

_TORCH = f"{Path(torch.__file__).parent}/"
_STDLIB = f"{sysconfig.get_path('stdlib')}/"
_MAX_NESTING = 16

_SCALARS = {
    type(None),
    type(...),
    type(NotImplemented),
    bool,
    bytes,
    complex,
    float,
    int,
    range,
    str,
    torch.device,
    torch.dtype,
    torch.finfo,
    torch.iinfo,
    torch.layout,
    torch.memory_format,
    torch.Size,
}
_BUILTIN_CALLABLES = (
    types.BuiltinFunctionType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
    np.ufunc,
)
_MAPPINGS = (dict, types.MappingProxyType)
_SETS: tuple[type[Any], ...] = (set, frozenset, type({}.keys()))
_SEQUENCES = (list, tuple, collections.deque)


class Uncacheable(Exception):
    """The compiled code depends on something that another process could not check."""


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def is_library_file(filename: str) -> bool:
    """Whether the file is part of torch or Python, whose versions are in the cache key."""
    if filename.startswith((_TORCH, "<frozen ")):
        return True
    return filename.startswith(_STDLIB) and "-packages/" not in filename[len(_STDLIB) :]


def has_identity(value: object) -> bool:
    """Whether `is` gives the same answer in every process. Python may intern equal constants."""
    return type(value) not in _SCALARS and not isinstance(value, tuple | frozenset | types.CodeType)


def functions_in(member: object) -> list[types.FunctionType]:
    """The Python functions behind a function, a method or a class's attribute."""
    if isinstance(member, types.FunctionType):
        return [member]
    if isinstance(member, staticmethod | classmethod | types.MethodType):
        return functions_in(member.__func__)
    if isinstance(member, property | types.DynamicClassAttribute):
        return functions_in(member.fget) + functions_in(member.fset)
    if isinstance(member, functools.cached_property | functools.partial | functools.partialmethod):
        return functions_in(member.func)
    return []


class Fingerprinter:
    """Describes objects for one trace, and remembers the code that its descriptions cover.

    `names` are the strings that the trace handled. No other attribute or key can have been looked
    up, so a description says only which of these an object has.
    """

    def __init__(self, names: Collection[str | bytes], tensor_names: Mapping[int, str]) -> None:
        self._names = frozenset(names)
        self._tensor_names = tensor_names
        self._classes: dict[type, str] = {}
        self._code: dict[types.CodeType, str] = {}

    def covers(self, code: types.CodeType) -> bool:
        return code in self._code

    def describe(self, value: Any, depth: Depth, nesting: int = 0) -> object:
        """The fingerprint of `value`. Raises `Uncacheable` if it can have none."""
        if type(value) in _SCALARS:
            return repr(value)
        if type(value) is dict and depth is Depth.SHALLOW:  # a fast path for the usual case
            keys = self._keys(value, depth)
            return bool(value), [self.describe(key, depth, nesting + 1) for key in keys]
        if nesting > _MAX_NESTING:
            raise Uncacheable(f"it is nested more than {_MAX_NESTING} deep")
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value, ())
        if isinstance(value, types.CodeType):
            return self._code_digest(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        content = self._content(value, depth, nesting + 1)
        return self._class(type(value)), self._attributes(value), content

    def _content(self, value: Any, depth: Depth, nesting: int) -> object:
        """What an instance holds, apart from its class and the names of its attributes."""

        def whole(part: Any) -> object:
            return self.describe(part, Depth.VALUE, nesting)

        def shallow(part: Any) -> object:
            return self.describe(part, Depth.SHALLOW, nesting)

        if isinstance(value, _MAPPINGS):
            if depth is Depth.VALUE:
                return [(whole(key), whole(item)) for key, item in value.items()]
            return bool(value), [shallow(key) for key in self._keys(value, depth)]
        if isinstance(value, Tensor):
            return self._tensor(value, depth)
        if isinstance(value, enum.Enum):
            return value.name, shallow(value.value)
        if isinstance(value, _SEQUENCES):
            return [whole(item) for item in value] if depth is Depth.VALUE else len(value)
        if isinstance(value, _SETS):
            return bool(value), sorted(repr(shallow(key)) for key in self._keys(value, depth))
        if isinstance(value, types.MethodType):
            return shallow(value.__func__), shallow(value.__self__)
        if isinstance(value, _BUILTIN_CALLABLES):
            return _qualified_name(value), self._receiver(value, depth, nesting)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, slice):
            return whole((value.start, value.stop, value.step))
        if isinstance(value, str | bytes | int | float | np.generic | np.dtype):
            return repr(value)
        if torch_private.op_name(value) or type(value).__module__ == "typing":
            return str(value)
        if functions := functions_in(value):
            return [shallow(function) for function in functions]
        if depth is not Depth.VALUE or type(value) is object:
            return None
        if isinstance(value, types.UnionType | types.GenericAlias):
            return repr(value)
        if isinstance(value, dataclasses.Field):
            return whole((value.name, value.default, value.init, value.compare, value.kw_only))
        if _has_only_attributes(value):
            return whole(vars(value))
        if hasattr(type(value), "__entries"):  # an enum of pybind11, such as SDPBackend
            return repr(value)
        raise Uncacheable(f"a {type(value).__qualname__} cannot be compared between processes")

    def _keys(self, container: Any, depth: Depth) -> list[Any]:
        if depth is not Depth.SHALLOW:
            return list(container)
        return [key for key in container if type(key) not in (str, bytes) or key in self._names]

    def _attributes(self, value: Any) -> list[str]:
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return []
        if torch_private.is_lazily_filled(value):
            return []
        return sorted(self._names.intersection(attributes))  # type: ignore[arg-type]

    def _receiver(self, method: Any, depth: Depth, nesting: int) -> object:
        """The object that a built-in method is bound to."""
        if getattr(method, "__module__", None):  # a built-in function, not a method
            return None
        return self.describe(getattr(method, "__self__", None), depth, nesting)

    def _tensor(self, tensor: Tensor, depth: Depth) -> object:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Uncacheable("its __torch_dispatch__ runs outside the trace")
        name = self._tensor_names.get(id(tensor))
        if name is None and depth is Depth.VALUE:
            raise Uncacheable("the tensor's values may have become constants")
        strides = tensor.stride() if tensor.layout is torch.strided else None
        layout = tuple(tensor.shape), strides, str(tensor.dtype), str(tensor.device)
        return name, layout, tensor.requires_grad

    def _module(self, module: types.ModuleType) -> object:
        is_lazy = type(module) is not types.ModuleType or "__getattr__" in vars(module)
        if is_lazy or _is_library_module(module):
            return module.__name__
        # Submodules appear as attributes once anyone has imported them.
        present = [
            name
            for name, value in vars(module).items()
            if name in self._names and not isinstance(value, types.ModuleType)
        ]
        return module.__name__, sorted(present)

    def _class(self, cls: type) -> str:
        if cls not in self._classes:
            parts = [(_qualified_name(base), self._members(base)) for base in cls.__mro__]
            self._classes[cls] = digest(parts)
        return self._classes[cls]

    def _members(self, cls: type) -> list[object]:
        """The class's own methods and constants that the trace may have used."""
        in_library = _is_library_module(sys.modules.get(cls.__module__))
        members: list[object] = []
        for name, member in sorted(vars(cls).items()):
            special = name.startswith("__")
            # Python calls special methods, and `nn.Module` calls `forward`, without naming them.
            implied = name == "forward" or (special and name != "__init__")
            if name not in self._names and not implied:
                continue
            functions = functions_in(member)
            if in_library and special:  # torch patches some of its own on the first compile
                functions = [x for x in functions if not is_library_file(x.__code__.co_filename)]
            if functions:
                described = [self._function(function, ()) for function in functions]
                members.append((name, type(member).__name__, described))
            elif not in_library and not special:
                members.append((name, _scalar_or_type(member)))
        return members

    def _function(self, function: types.FunctionType, callers: tuple[Any, ...]) -> object:
        """A function's code, defaults and closure.

        A captured value that the trace read has a path of its own, so its type is enough here.
        Captured functions are described in full: one that a decorator wraps may have no path.
        """
        if function in callers:
            return callers.index(function)
        captured = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            try:
                captured.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                captured.append(...)
        described = [
            self._function(value, (*callers, function))
            if isinstance(value, types.FunctionType)
            else _scalar_or_type(value)
            for value in captured
        ]
        scope = function.__globals__.get("__name__", "")
        in_module = getattr(sys.modules.get(scope), "__dict__", None) is function.__globals__
        code = self._code_digest(function.__code__)
        return digest((scope, in_module, code, described, self._attributes(function)))

    def _code_digest(self, code: types.CodeType) -> str:
        """Leaves out the file and line numbers, so that rerunning a notebook cell is a hit."""
        if code not in self._code:
            signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
            names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars)
            constants = self.describe(code.co_consts, Depth.VALUE)
            body = (code.co_code, code.co_exceptiontable, code.co_flags, constants)
            self._code[code] = digest((signature, names, body))
        return self._code[code]


def _scalar_or_type(value: object) -> str:
    return repr(value) if type(value) in _SCALARS else type(value).__qualname__


def _qualified_name(value: Any) -> str:
    return f"{getattr(value, '__module__', None)}.{getattr(value, '__qualname__', value.__name__)}"


def _is_library_module(module: types.ModuleType | None) -> bool:
    attributes = getattr(module, "__dict__", {})
    name = attributes.get("__name__", "")
    if name.partition(".")[0] == "torch" or name in sys.builtin_module_names:
        return True
    return is_library_file(attributes.get("__file__") or "")


def _has_only_attributes(value: object) -> bool:
    """Whether `__dict__` holds all of an object's state: it has no slots and no state in C."""
    plain = type("Plain", (), {})
    if isinstance(value, nn.Module) or not hasattr(value, "__dict__"):
        return False
    return type(value).__basicsize__ == plain.__basicsize__
