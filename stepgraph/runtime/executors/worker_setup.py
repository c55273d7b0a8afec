"""What a worker is told at its start: its rank, its GPU and the user's registered code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from stepgraph.config import EngineConfig
from stepgraph.kernels.platforms import Platform, register_platform, registered_platforms
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.registry import register_model, registered_models


@dataclass(frozen=True)
class RegisteredCode:
    """Those of the user's classes and platforms that an engine in another process needs."""

    models: dict[str, Any]
    platforms: dict[str, Platform]

    @classmethod
    def needed_by(cls, config: EngineConfig) -> Self:
        platforms = {
            name: x for name, x in registered_platforms().items() if name == config.platform
        }
        return cls(_needed_models(config), platforms)

    def register(self) -> None:
        for architecture, model_class in self.models.items():
            register_model(architecture, model_class)
        for name, platform in self.platforms.items():
            register_platform(name, platform)


@dataclass(frozen=True)
class WorkerSetup:
    config: EngineConfig
    rank: int
    device: int | None
    code: RegisteredCode


def worker_setups(config: EngineConfig) -> list[WorkerSetup]:
    """One for each rank."""
    devices = rank_devices(config)
    code = RegisteredCode.needed_by(config)
    launched = replace(config, distributed_executor_backend="external_launcher")
    return [WorkerSetup(launched, rank, device, code) for rank, device in enumerate(devices)]


def rank_devices(config: EngineConfig) -> Sequence[int | None]:
    """The index of each rank's GPU."""
    num_gpus = torch.cuda.device_count()
    if not num_gpus and not config.devices:
        return [None] * config.world_size
    devices = config.devices or range(config.world_size)
    if max(devices) >= num_gpus:
        raise ValueError(
            f"the parallel sizes and devices need {max(devices) + 1} GPUs, and there are "
            f"{num_gpus}; ranks share a GPU only if you name it for each, as in devices=[0, 0]"
        )
    return devices


def _needed_models(config: EngineConfig) -> dict[str, Any]:
    """Of the classes that the user has registered, those that the checkpoints name."""
    registered = registered_models()
    if not registered:
        return {}
    target = Checkpoint(config.model, config.revision, config.hub_access)
    configs = [target.config() | config.hf_overrides]
    speculation = config.speculative_config
    if speculation and speculation.has_model and speculation.model:
        draft = Checkpoint(speculation.model, speculation.revision, config.hub_access)
        configs.append(draft.config())
    named = [name for fields in configs for name in fields.get("architectures") or ()]
    return {name: model_class for name, model_class in registered.items() if name in named}
