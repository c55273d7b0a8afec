"""torch's process-wide settings and registries, as far as they shape compiled code."""

import contextlib
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from stepgraph.torch_private import inductor_options

# Options with these prefixes or words say how a compile is run or reported, not what it generates.
_IGNORED_PREFIXES = ("trace.", "compile_threads", "fx_graph_cache", "autotune_local_cache")
_IGNORED_WORDS = {
    "dir",
    "log",
    "logging",
    "progress",
    "quiesce",
    "remote",
    "timeout",
    "verbose",
    "worker",
}

_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def compiler_options(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's and AOTAutograd's options, whether set by default, environment or code."""
    import torch._functorch.config
    import torch._inductor.config

    inductor: Any = torch._inductor.config
    autograd: Any = torch._functorch.config
    options = inductor.get_config_copy() | inductor_options(overrides)
    for name, value in autograd.get_config_copy().items():
        if "cache" not in name:
            options[f"functorch.{name}"] = value
    return options_that_shape_code(options)


def options_that_shape_code(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sorted(options.items()) if not _is_ignored(name)}


def may_have_set_options() -> bool:
    """Whether code may have set Inductor's options. Reading them takes an import of seconds."""
    return "torch._inductor.config" in sys.modules


def has_custom_passes() -> bool:
    """Whether the user has set a pass of their own in Inductor's config."""
    options = compiler_options({}) if may_have_set_options() else {}
    return any(value for name, value in options.items() if "custom" in name and "pass" in name)


def _is_ignored(name: str) -> bool:
    words = re.split("[._]", name)
    return name.startswith(_IGNORED_PREFIXES) or not _IGNORED_WORDS.isdisjoint(words)


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s. `torch.set_default_device` makes one."""
    return torch.overrides._get_current_function_mode_stack()


def without_handle_ids(owner: object, name: str, table: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Renumber a module's hooks from 0. Their real ids come from a process-wide counter."""
    if not isinstance(owner, torch.nn.Module) or name not in _HOOK_TABLES:
        return table
    handles = sorted({handle for other in _HOOK_TABLES for handle in getattr(owner, other)})
    return {handles.index(handle): hook for handle, hook in table.items()}


def fake_tensors() -> contextlib.AbstractContextManager[Any]:
    """In it, new tensors hold no data, and custom operations run their fakes."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


def hint_of(size: Any) -> Any:
    """A symbolic number's value in the example that was traced, if it has one."""
    return size.node.hint


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def op_overloads(name: str) -> list[Any]:
    namespace, _, op = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), op)
    return [getattr(packet, overload) for overload in packet.overloads()]


def op_schema(overload: Any) -> str:
    return str(overload._schema)


def op_fake(overload: Any) -> Any:
    """The Python function that gives an operation's shapes, if it has one."""
    custom = torch._library.custom_ops.OPDEFS.get(overload.name())
    if custom is not None:
        return custom._abstract_fn
    kernel = torch._library.simple_registry.singleton.find(overload.name()).fake_impl.kernel
    return kernel and kernel.func


def is_opaque_to_compiler(overload: Any) -> bool:
    """Whether compiled code calls the operation by name, rather than holding a copy of its body."""
    from torch._inductor import decomposition, lowering

    name = overload.name()
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    custom = torch._library.custom_ops.OPDEFS.get(name)
    return not (
        torch._C._dispatch_has_kernel_for_dispatch_key(name, composite)
        or composite in overload.py_kernels
        or (custom is not None and custom._torch_dispatch_fns)  # as `triton_op` has
        or overload in decomposition.decompositions
        or (overload in lowering.lowerings and overload not in lowering.fallbacks)
    )


def module_hooks(module: torch.nn.Module) -> list[Any]:
    """The functions that run before and after its forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
