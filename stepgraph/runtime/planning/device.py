"""Choosing the platform, the device and the data types."""

import importlib.util
import logging
import os

import torch

from stepgraph.compile import toolchain
from stepgraph.compile.cache import CompileCache
from stepgraph.config import EngineConfig
from stepgraph.kernels.platforms import Platform
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.runtime.planning.choices import Choice, Choices

logger = logging.getLogger("stepgraph")


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def missing_for_triton(config: EngineConfig) -> str | None:
    """The host tool that Triton lacks, if it has anything left to build."""
    missing = toolchain.missing_for_triton()
    cache = CompileCache(config.compilation_config.cache_dir)
    if missing and any(cache.kernels.glob("*/*cuda_utils*")):
        return None  # the cache was filled on a machine that had the tools
    return missing


def choose_platform(config: EngineConfig, choices: Choices) -> str:
    asked = config.platform
    if asked == "triton" and not has_triton():
        raise ValueError('platform="triton" needs the triton package')
    if not torch.cuda.is_available():
        return choices.choose("platform", asked, "torch", "there is no CUDA device")
    if has_triton() and torch.cuda.get_device_capability() >= (8, 0):
        return choices.choose("platform", asked, "triton", "there is a CUDA device")
    reason = "the kernels need Triton and compute capability 8.0"
    if asked is None:
        logger.warning("running on slow PyTorch operations: %s", reason)
    return choices.choose("platform", asked, "torch", reason)


def choose_device(
    config: EngineConfig, platform_name: str, platform: Platform, choices: Choices
) -> torch.device:
    is_triton = platform_name == "triton"
    is_interpreted = is_triton and os.environ.get("TRITON_INTERPRET") == "1"
    has_gpu = torch.cuda.is_available() and not is_interpreted
    if is_triton and not (has_gpu or is_interpreted):
        raise ValueError('platform="triton" needs a CUDA device, and torch finds none')
    if is_triton and has_gpu and (missing := missing_for_triton(config)):
        raise ValueError(f"Triton cannot build its kernels' launchers: {missing}")

    device_type = platform.device or ("cuda" if has_gpu else "cpu")
    device = torch.empty(0, device=device_type).device  # with the current index
    gpu_name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    choices["device"] = Choice(f"{device}{gpu_name}", "the platform's")
    return device


def choose_dtype(
    config: EngineConfig,
    model_config: ModelConfig,
    model_class: type[Backbone],
    device: torch.device,
    choices: Choices,
) -> torch.dtype:
    asked = None if config.dtype == "auto" else getattr(torch, config.dtype)
    if asked is torch.float16 and model_class.overflows_float16:
        raise ValueError(f"{model_class.__name__} overflows in float16; use bfloat16")
    saved = model_config.get("dtype") or model_config.get("torch_dtype")
    if device.type == "cpu":
        return choices.choose("dtype", asked, torch.float32, "most CPUs are slow in 16 bits")
    if model_class.overflows_float16:
        return choices.choose("dtype", asked, torch.bfloat16, "the model overflows in float16")
    if saved in ("float16", "bfloat16"):
        return choices.choose("dtype", asked, getattr(torch, saved), "the checkpoint's")
    if model_class.is_encoder or model_class.prefers_float16:
        return choices.choose("dtype", asked, torch.float16, "the finer type of 16 bits")
    return choices.choose("dtype", asked, torch.bfloat16, "half the bytes of float32")
