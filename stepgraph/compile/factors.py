"""What shapes the compiled code and is known before any trace: settings, versions and the device.

These find the cache's candidates. Each candidate's `Dependencies` then say whether it still holds.
"""

import functools
import json
import platform
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stepgraph.compile.entries import checksum
from stepgraph.compile.fingerprints import Uncacheable, digest
from stepgraph.compile.settings import CompileSettings
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.platforms import find_platform, is_built_in_operation
from stepgraph.torch_private import state

_PACKAGE = Path(__file__).parents[1]


def cache_factors(model: nn.Module, batch: Batch, settings: CompileSettings) -> dict[str, Any]:
    """Raises `Uncacheable` for a setting that cannot be compared between processes."""
    device = batch.positions.device
    if state.may_have_set_options():
        described_options(settings)  # only code can have set one that cannot be compared
    asked = state.options_that_shape_code(settings.inductor_options)
    factors = {
        "model class": f"{type(model).__module__}.{type(model).__qualname__}",
        "weight shapes": digest([(x.shape, x.dtype) for x in model.parameters()]),
        "dtype": str(next(x.dtype for x in model.parameters())),
        "kv_cache_dtype": str(batch.caches[0].dtype) if batch.caches else None,
        "block_size": batch.caches[0].shape[3] if batch.caches else None,
        "state shapes": digest([state.shape[1:] for state in batch.states]),
        "platform": batch.platform,
        # The passes give only our own operations some fusions.
        "platform's operations": [
            name
            for name, x in vars(find_platform(batch.platform)).items()
            if is_built_in_operation(x)
        ],
        "attention_backend": batch.attention_backend,
        "mode": settings.mode.name,
        "splitting_ops": sorted(settings.splitting_ops),
        "passes": settings.passes,
        "compile_sizes": settings.compile_sizes,
        "inductor_compile_config": {
            name: repr(_describe_option(name, value)) for name, value in asked.items()
        },
        **_torch_settings(),
        "stepgraph source": _own_source(),
        "python": platform.python_version(),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "transformers": metadata.version("transformers") if _runs_transformers(model) else None,
        "triton": metadata.version("triton") if device.type == "cuda" else None,
        "device": _describe_device(device),
    }
    return json.loads(json.dumps(factors))  # with lists for tuples, as in a stored entry


def described_options(settings: CompileSettings) -> dict[str, object]:
    """All of Inductor's options. They matter only to an entry that has code of Inductor's."""
    options = state.compiler_options(settings.inductor_options)
    return {name: _describe_option(name, value) for name, value in options.items()}


def _torch_settings() -> dict[str, Any]:
    matmul = torch.backends.cuda.matmul
    return {
        "default dtype": str(torch.get_default_dtype()),
        "torch function modes": [type(mode).__qualname__ for mode in state.function_modes()],
        "float32 matmul precision": matmul.fp32_precision,
        "reduced precision reductions": [
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_bf16_reduced_precision_reduction,
        ],
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.backends": {
            "cudnn": torch.backends.cudnn.enabled,
            "mkldnn": torch.backends.mkldnn.enabled,
            "cudnn_sdp": torch.backends.cuda.cudnn_sdp_enabled(),
            "flash_sdp": torch.backends.cuda.flash_sdp_enabled(),
            "math_sdp": torch.backends.cuda.math_sdp_enabled(),
            "mem_efficient_sdp": torch.backends.cuda.mem_efficient_sdp_enabled(),
        },
        "cache_key_tag": torch.compiler.config.cache_key_tag,
    }


def _describe_option(name: str, value: Any) -> object:
    """An Inductor option as plain data that is the same in every process."""
    if isinstance(value, str | int | float | torch.dtype | None):
        return value
    if isinstance(value, dict):
        return sorted((repr(key), _describe_option(name, x)) for key, x in value.items())
    if isinstance(value, list | tuple):
        return [_describe_option(name, x) for x in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe_option(name, x)) for x in value)
    # Inductor's own contract for a custom pass: its `uuid` changes whenever it does.
    if not isinstance(value, type) and hasattr(value, "uuid") and value.uuid() is not None:
        return value.uuid()
    raise Uncacheable(f"Inductor's option {name} holds code that has no uuid()")


def _runs_transformers(model: nn.Module) -> bool:
    return any(type(x).__module__.startswith("transformers.") for x in model.modules())


@functools.cache
def _own_source() -> str:
    """A digest of stepgraph's source, so that any edit to it invalidates the cache."""
    return digest(sorted(checksum(path.read_bytes()) for path in _PACKAGE.rglob("*.py")))


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # Inductor writes the device's index into its code.
        return f"{gpu.name} sm_{gpu.major}{gpu.minor} as {device}"
    if device.type != "cpu":
        return device.type
    # C++ kernels are built for this exact processor and thread count.
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.processor()]
    features = sorted({x for x in lines if x.startswith(("flags", "Features"))} or lines)
    processor = digest((features, torch.backends.cpu.get_cpu_capability()))
    return f"{sysconfig.get_platform()} {processor}, {torch.get_num_threads()} threads"
