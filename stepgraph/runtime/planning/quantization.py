"""Choosing how weights, activations and the KV cache are quantized."""

import torch

from stepgraph.config import EngineConfig
from stepgraph.kernels.linear.quantize_reference import PER_GROUP, PER_TOKEN, STATIC
from stepgraph.kernels.linear.weight import FP8, INT8
from stepgraph.kernels.platforms import find_platform
from stepgraph.models.config import ModelConfig
from stepgraph.models.quantization.kv_scales import check_kv_cache_scheme
from stepgraph.models.quantization.schemes import (
    WEIGHT_ONLY_ADVICE,
    Scheme,
    find_scheme,
    kv_cache_scheme,
    quantization_fields,
)
from stepgraph.runtime.planning.choices import Choices

_FP8_CAPABILITY = (8, 9)
_SCALES_IN_WORDS = {
    PER_TOKEN: "a scale for each token",
    PER_GROUP: "a scale for each token and group",
    STATIC: "static scales",
}


def choose_quantization(
    config: EngineConfig,
    model_config: ModelConfig,
    platform_name: str,
    device: torch.device,
    choices: Choices,
) -> Scheme | None:
    """The scheme as it runs, so without activations if they stay unquantized."""
    scheme = find_scheme(model_config, config.quantization)
    asked_scheme = scheme if config.quantization else None
    choices.choose("quantization", asked_scheme, scheme, "the checkpoint's")
    asked = config.quantize_activations
    if scheme is None:
        if asked:
            raise ValueError(
                "quantize_activations=True needs quantized weights; pass a W8A8 checkpoint, or "
                'quantization="fp8"'
            )
        return None

    has_int8 = any(method.weight_format == INT8 for method in scheme.methods)
    if has_int8 and not find_platform(platform_name).runs_w8a8:
        raise ValueError(f"the checkpoint has INT8 weights, and {_lacks_w8a8(platform_name)}")
    obstacle = _obstacle_to_w8a8(config, model_config, scheme, platform_name, device)
    if asked and obstacle:
        raise ValueError(f"quantize_activations=True cannot be followed: {obstacle}")
    if asked is False or obstacle:
        choices.choose("quantize_activations", asked, False, obstacle or "")
        return scheme.weight_only()

    refusals = [method.input_refusal for method in scheme.methods if method.input_refusal]
    if refusals:
        raise ValueError(f"{refusals[0]}; {WEIGHT_ONLY_ADVICE}")
    scales = {_SCALES_IN_WORDS[x.input_scheme] for x in scheme.methods if x.input_scheme}
    reason = f"the scheme's: {', '.join(sorted(scales))}"
    choices.choose("quantize_activations", asked, True, reason)
    return scheme


def choose_cache_dtype(
    config: EngineConfig,
    model_config: ModelConfig,
    platform_name: str,
    device: torch.device,
    dtype: torch.dtype,
    choices: Choices,
) -> torch.dtype:
    fields = quantization_fields(model_config)
    if config.kv_cache_dtype == "auto":
        reason = "the model's"
        if kv_cache_scheme(fields):
            reason += "; only 'fp8' uses the checkpoint's scales"
        return choices.choose("kv_cache_dtype", None, dtype, reason)
    if lacking := _lacks_fp8(platform_name, device):
        raise ValueError(f"an FP8 KV cache {lacking}")
    check_kv_cache_scheme(fields)
    return choices.choose("kv_cache_dtype", torch.float8_e4m3fn, dtype, "")


def _obstacle_to_w8a8(
    config: EngineConfig,
    model_config: ModelConfig,
    scheme: Scheme,
    platform_name: str,
    device: torch.device,
) -> str | None:
    if not scheme.quantizes_activations:
        return "the scheme quantizes only weights"
    if bound := quantization_fields(model_config).get("activation_scale_ub"):
        # Without the clamp, an outlier would cost a token's other values their precision.
        return f"the scheme clamps activations to activation_scale_ub={bound}, and our W8A8 cannot"
    if config.batch_invariant:
        return "batch_invariant has only weight-only kernels"
    if not find_platform(platform_name).runs_w8a8:
        return _lacks_w8a8(platform_name)
    has_fp8_inputs = any(
        method.weight_format == FP8 and (method.input_scheme or method.input_refusal)
        for method in scheme.methods
    )
    if has_fp8_inputs and (lacking := _lacks_fp8(platform_name, device)):
        return f"W8A8 in FP8 {lacking}"
    return None


def _lacks_w8a8(platform_name: str) -> str:
    return f"platform {platform_name!r} has GEMMs of its own, and does not set supports_w8a8"


def _lacks_fp8(platform_name: str, device: torch.device) -> str | None:
    if platform_name != "triton" or device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= _FP8_CAPABILITY:
        return None
    return f"needs compute capability 8.9, and the GPU has {major}.{minor}"
