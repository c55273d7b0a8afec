"""What a result was measured on: the device, the versions and the engine's arguments."""

import dataclasses
import json
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

import stepgraph
from stepgraph.config import EngineConfig
from stepgraph.lora.request import LoRARequest
from stepgraph.runtime.planning.plan import Plan


def describe_environment(
    config: EngineConfig, plan: Plan, loras: Sequence[LoRARequest]
) -> dict[str, Any]:
    """Plain JSON values."""
    is_gpu = plan.device.type == "cuda"
    return {
        "model": config.model,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "engine_arguments": _changed_arguments(config),
        "lora_paths": [lora.lora_path for lora in loras],
        "device": torch.cuda.get_device_name(plan.device) if is_gpu else "cpu",
        "cpu_threads": torch.get_num_threads(),
        "versions": {
            "stepgraph": stepgraph.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": metadata.version("triton") if is_gpu else None,
            "cuda": torch.version.cuda if is_gpu else None,
        },
    }


def summarize_environment(environment: dict[str, Any]) -> str:
    """One line of what `describe_environment` gives."""
    versions = [f"{name} {value}" for name, value in environment["versions"].items() if value]
    subject = f"{environment['model']} in {environment['dtype']} on {environment['device']}"
    return f"{subject} ({', '.join(versions)})"


def _changed_arguments(config: EngineConfig) -> dict[str, Any]:
    defaults = vars(EngineConfig(model=config.model))
    changed = {name: value for name, value in vars(config).items() if value != defaults[name]}
    changed.pop("hf_token", None)  # results are shared
    return json.loads(json.dumps(changed, default=_as_json))


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: field for name, field in vars(value).items() if field is not None}
    return str(value)
