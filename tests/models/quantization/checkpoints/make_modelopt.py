"""Checkpoints calibrated and exported by NVIDIA's ModelOpt."""

import copy

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization.tensor_quant import scaled_e4m3
from shared import (
    HERE,
    calibration_tokens,
    merged_input_scales,
    random_model,
    stored,
    write_expected,
)


def fake_quantize(x, amax):
    return scaled_e4m3(x, amax, None, 4, 3)


def make(name, config):
    folder = HERE / name
    model = random_model(name, "llama", torch.bfloat16)
    mtq.quantize(model, copy.deepcopy(config), lambda model: model(calibration_tokens()))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = stored(folder)
    weights = {}
    for key in (x.removesuffix(".weight_scale") for x in tensors if x.endswith(".weight_scale")):
        scales = tensors[f"{key}.weight_scale"].reshape(-1, 1)
        weight = tensors[f"{key}.weight"]
        weights[key] = from_quantized_weight(weight, scales, "fp8", torch.float32)
    static_scales = merged_input_scales(folder)

    def round_input(key, x):
        if static_scales:
            return fake_quantize(x, 448 * static_scales[key])
        return fake_quantize(x, x.abs().amax(-1, keepdim=True))

    def round_kv(keys, values):
        attention = "model.layers.0.self_attn"
        return (
            fake_quantize(keys, 448 * tensors[f"{attention}.k_proj.k_scale"]),
            fake_quantize(values, 448 * tensors[f"{attention}.v_proj.v_scale"]),
        )

    write_expected(folder, weights, round_input, round_kv if name.endswith("-kv") else None)


if __name__ == "__main__":
    with_kv_cache = mtq.utils.update_quant_cfg_with_kv_cache_quant(
        copy.deepcopy(mtq.FP8_DEFAULT_CFG), mtq.FP8_KV_CFG["quant_cfg"]
    )
    make("modelopt-kv", with_kv_cache)
    make("modelopt-channel", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG)
