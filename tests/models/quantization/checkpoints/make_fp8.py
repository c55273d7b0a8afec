"""Checkpoints with `quant_method: fp8`, quantized by transformers' fine-grained FP8 operation."""

from types import SimpleNamespace

import torch
from shared import (
    GROUP,
    HERE,
    UNQUANTIZED,
    calibration_inputs,
    merged_input_scales,
    random_model,
    store,
    stored,
    write_expected,
)
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def input_rounding(folder, block):
    """transformers quantizes activations only in GPU kernels, so this follows their formula."""
    static_scales = merged_input_scales(folder)

    def round_input(layer, x):
        if block is None:
            groups, scales = x, static_scales[layer]
        else:
            groups = x.unflatten(-1, (-1, block[1]))
            scales = groups.abs().amax(-1, keepdim=True) / 448
        rounded = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (rounded.float() * scales).view(x.shape)

    return round_input


def make(name, family, block):
    folder = HERE / name
    model = random_model(name, family, torch.bfloat16)
    inputs = calibration_inputs(model)
    model.save_pretrained(folder)  # Splits the stacked experts into their published names.
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors, weights = stored(folder), {}
    for key, tensor in list(tensors.items()):
        layer = key.removesuffix(".weight")
        if tensor.ndim < 2 or layer.split(".")[-1] in UNQUANTIZED:
            continue
        tensors |= Fp8Quantize(quantizer).convert({key: tensor})
        pair = {"weight$": tensors[key], "weight_scale_inv": tensors[f"{key}_scale_inv"]}
        weights[layer] = Fp8Dequantize(quantizer).convert(pair)["weight"]
        if block is None:  # One block per matrix, under AutoFP8's names.
            tensors[f"{key}_scale"] = tensors.pop(f"{key}_scale_inv").reshape(())
            tensors[f"{layer}.input_scale"] = inputs[layer].abs().max().float() / 448
    store(folder, tensors)
    static = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    model.config.quantization_config = config if block else static
    model.config.save_pretrained(folder)
    has_experts = family == "deepseek_v3"  # Stacked experts have no layers whose inputs to round.
    write_expected(folder, weights, None if has_experts else input_rounding(folder, block))


if __name__ == "__main__":
    make("fp8-block", "qwen3", (GROUP, GROUP))
    make("fp8-deepseek", "deepseek_v3", (GROUP, GROUP))
    make("fp8-tensor", "llama", None)
