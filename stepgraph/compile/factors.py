"""Everything that shapes the compiled code, and so keys the cache. Weights' values do not."""

import functools
import hashlib
import inspect
import json
import os
import platform
import sys
import sysconfig
import types
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.compile.inputs import model_tensors
from stepgraph.compile.settings import CompileSettings
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig

_PACKAGE = Path(__file__).parents[1]
_PROVENANCE = ("_name_or_path", "name_or_path", "transformers_version", "use_cache")
"""Fields that saving a fine-tune changes, and that no model reads."""


def cache_factors(
    model: nn.Module, config: ModelConfig, batch: Batch, settings: CompileSettings
) -> dict[str, Any]:
    device, tensors = batch.positions.device, model_tensors(model)
    factors = {
        "model class": f"{type(model).__module__}.{type(model).__qualname__}",
        "model source": _foreign_source(model),
        "model structure": _digest(map(_describe_module, model.modules())),
        "model config": _kept_config(model),
        "weight shapes": _digest(_describe_tensors(tensors)),
        "dtype": str(next(x.dtype for x in model.parameters())),
        "kv_cache_dtype": str(batch.caches[0].dtype) if batch.caches else None,
        "block_size": batch.caches[0].shape[3] if batch.caches else None,
        "max_model_len": config.max_model_len,
        "max_num_batched_tokens": settings.max_tokens,
        "platform": batch.platform,
        "attention_backend": batch.attention_backend,
        "mode": settings.mode.name,
        "splitting_ops": sorted(settings.splitting_ops),
        "passes": settings.passes,
        "compile_sizes": settings.compile_sizes,
        "inductor_compile_config": settings.inductor_options,
        "inductor environment": _inductor_environment(),
        "float32 matmul precision": torch.backends.cuda.matmul.fp32_precision,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "stepgraph source": _own_source(),
        "python": platform.python_version(),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "transformers": metadata.version("transformers") if _runs_transformers(model) else None,
        "triton": metadata.version("triton") if device.type == "cuda" else None,
        "device": _describe_device(device),
    }
    return json.loads(json.dumps(factors, default=repr))  # as it will read back


def _kept_config(model: nn.Module) -> list[dict[str, Any]]:
    """Only a config that the model keeps can shape a trace other than through its structure.

    So a fine-tune saved with other token ids, or by another transformers, finds its base's entry.
    """
    kept = (x for module in model.modules() for x in vars(module).values())
    configs = {id(x): x.fields for x in kept if isinstance(x, ModelConfig)}.values()
    return [{k: v for k, v in fields.items() if k not in _PROVENANCE} for fields in configs]


def _runs_transformers(model: nn.Module) -> bool:
    return any(type(x).__module__.startswith("transformers.") for x in model.modules())


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


@functools.cache
def _own_source() -> str:
    return _digest(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))


def _describe_tensors(tensors: dict[str, Tensor]) -> Iterable[object]:
    first_name: dict[int, str] = {}  # ties decide which name the program reads
    for name, x in tensors.items():
        yield name, first_name.setdefault(id(x), name), x.shape, x.stride(), x.dtype


def _describe_module(module: nn.Module) -> object:
    """Its plain attributes become constants in the trace."""
    attributes = {name: x for name, x in vars(module).items() if name not in _MODULE_INTERNALS}
    return type(module).__qualname__, _describe_value(attributes)


_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def _describe_value(value: Any, depth: int = 4) -> object:
    if isinstance(value, str | int | float | bytes | torch.dtype | None):
        return value
    if isinstance(value, types.CodeType):
        constants = [_describe_value(x, depth) for x in value.co_consts]
        return value.co_code, value.co_names, constants
    if not depth or isinstance(value, Tensor | nn.Module | ModelConfig):
        return type(value).__qualname__
    if isinstance(value, dict):
        return [(repr(key), _describe_value(x, depth - 1)) for key, x in value.items()]
    if isinstance(value, list | tuple):
        return [_describe_value(x, depth - 1) for x in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe_value(x, depth - 1)) for x in value)
    if isinstance(value, functools.partial):
        return _describe_value([value.func, value.args, value.keywords], depth)
    if isinstance(value, types.ModuleType | type) or inspect.isroutine(value):
        return getattr(value, "__qualname__", value.__name__)
    return type(value).__qualname__, _describe_value(getattr(value, "__dict__", None), depth - 1)


def _foreign_source(model: nn.Module) -> str:
    """The code of a user's own classes, and the functions and constants that it reaches.

    It is read from the live objects, so it is right in a notebook, and after an edit on disk.
    """
    pending: list[Any] = [x for module in model.modules() for x in vars(module).values()]
    pending += [type(module) for module in model.modules()]
    seen: dict[int, Any] = {}
    parts = []
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        reached = _reached_from(item)
        code = getattr(item, "__code__", None) if reached else None
        parts += [_describe_value([code, reached])] if reached else []
        pending += reached
    return _digest(parts)


def _reached_from(item: Any) -> list[Any]:
    if isinstance(item, staticmethod | classmethod | types.MethodType):
        return [item.__func__]
    if isinstance(item, functools.partial | property):
        return [item.func if isinstance(item, functools.partial) else item.fget]
    if isinstance(item, type) and not _is_versioned(item.__module__):
        members = [x for name, x in vars(item).items() if name not in ("__dict__", "__weakref__")]
        return [*item.__bases__, *members]
    if isinstance(item, dict | list | tuple):
        return list(item.values() if isinstance(item, dict) else item)
    if not isinstance(item, type | Tensor) and not _is_versioned(type(item).__module__):
        return [type(item), *getattr(item, "__dict__", {}).values()]
    if not isinstance(item, types.FunctionType) or _is_versioned(item.__module__):
        return []
    names = _names_in(item.__code__)
    reached = [item.__globals__[name] for name in names if name in item.__globals__]
    reached += inspect.getclosurevars(item).nonlocals.values()
    for holder in [x for x in reached if isinstance(x, types.ModuleType)]:
        if not _is_versioned(holder.__name__):
            reached += [vars(holder)[name] for name in names if name in vars(holder)]
    return [item.__defaults__, item.__kwdefaults__, *reached]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


def _is_versioned(module: str | None) -> bool:
    """Whether another factor already covers this module's code."""
    root = (module or "").partition(".")[0]
    return root in ("stepgraph", "torch", "transformers") or root in sys.stdlib_module_names


def _inductor_environment() -> dict[str, str]:
    settings = {k: v for k, v in os.environ.items() if k.startswith("TORCHINDUCTOR_")}
    return {name: value for name, value in settings.items() if not name.endswith("_DIR")}


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} sm_{card.major}{card.minor}"
    if device.type != "cpu":
        return device.type
    # C++ kernels are built for this very processor and thread count.
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.processor()]
    features = _digest(sorted({x for x in lines if x.startswith(("flags", "Features"))} or lines))
    return f"{sysconfig.get_platform()} {features}, {torch.get_num_threads()} threads"
