"""Checkpoints compressed by compressed-tensors. Takes the folders to make as arguments."""

import sys

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp
from shared import (
    GROUP,
    HERE,
    calibration_inputs,
    calibration_kv,
    merged_input_scales,
    projections,
    random_model,
    write_expected,
)

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
FP8 = {"num_bits": 8, "type": "float"}
CHANNEL = {
    "weights": FP8 | {"strategy": "channel"},
    "input_activations": FP8 | {"strategy": "token", "dynamic": True},
}
TENSOR = {
    "weights": FP8 | {"strategy": "tensor"},
    "input_activations": FP8 | {"strategy": "tensor"},
}
BLOCK = {
    "weights": FP8 | {"strategy": "block", "block_structure": [GROUP, GROUP]},
    "input_activations": FP8 | {"strategy": "group", "group_size": GROUP, "dynamic": True},
}
INT8 = {"num_bits": 8, "type": "int"}
INT8_DYNAMIC = {
    "weights": INT8 | {"strategy": "channel"},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
}
INT8_STATIC = INT8_DYNAMIC | {"input_activations": INT8 | {"strategy": "tensor"}}
INT8_PACKED = {"weights": INT4 | INT8 | {"symmetric": False}}
MIXED = [
    {"targets": ["Linear"], **CHANNEL},
    {"targets": ["re:.*(gate|up)_proj$"], "weights": CHANNEL["weights"]},
    {"targets": ["model.layers.0.self_attn.o_proj"], **INT8_STATIC},
    {"targets": ["re:.*down_proj$", "re:.*o_proj$"], "weights": INT4},
]
ROUTER = "re:.*mlp.gate$"
# The family, one scheme or a list of config groups, and the layers to ignore.
FIXTURES = {
    "ct-int4": ("llama", {"weights": INT4}),
    "ct-int4-asymmetric": ("llama", {"weights": INT4 | {"symmetric": False}}),
    "ct-int4-act-order": ("llama", {"weights": INT4 | {"actorder": "group"}}),
    "ct-int4-moe": ("qwen3_moe", {"weights": INT4}, ROUTER),
    "ct-fp8-tensor": ("llama", TENSOR),
    "ct-fp8-channel": ("llama", CHANNEL, "re:.*down_proj"),
    "ct-fp8-block": ("llama", BLOCK),
    "ct-fp8-moe": ("qwen3_moe", CHANNEL, ROUTER),
    "ct-fp8-kv": ("llama", CHANNEL),
    "ct-int8": ("llama", INT8_DYNAMIC),
    "ct-int8-static-moe": ("qwen3_moe", INT8_STATIC, ROUTER),
    "ct-int8-packed": ("llama", INT8_PACKED),
    "ct-mixed": ("llama", MIXED),
}


def observe(layer, prefix, values, args):
    """Sets a layer's scales and zero points from the range of the values that share each."""
    rows, columns = values.shape
    height, width = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, GROUP),
        "block": (GROUP, GROUP),
    }[args.strategy]
    tiles = values.reshape(rows // height, height, columns // width, width)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
    for key, value in ((f"{prefix}_scale", scale), (f"{prefix}_zero_point", zero)):
        parameter = getattr(layer, key)
        parameter.copy_(value.reshape(parameter.shape))


def calibrate(layer, inputs):
    scheme, weight = layer.quantization_scheme, layer.weight
    if scheme.weights.actorder == "group":
        order = inputs.float().square().sum(0).argsort(descending=True)
        layer.weight_g_idx.copy_(order.argsort() // GROUP)
        weight = weight[:, order]
    observe(layer, "weight", weight, scheme.weights)
    if scheme.input_activations and not scheme.input_activations.dynamic:
        observe(layer, "input", inputs, scheme.input_activations)


def calibrate_kv_cache(attention, keys, values, args):
    for scale, x in ((attention.k_scale, keys), (attention.v_scale, values)):
        scale.copy_(calculate_qparams(x.min(), x.max(), args)[0])


def input_rounding(folder, layers):
    """The library's fake quantization of each layer's input, or None if no layer has any."""
    args_of = {key: layer.quantization_scheme.input_activations for key, layer in layers.items()}
    static_scales = merged_input_scales(folder)

    def round_input(key, x):
        shape = x.shape
        args = args_of[key]
        if args is None:
            return x
        if not args.dynamic:
            scale = static_scales[key]
        elif args.type == "int":  # The library divides by 127.5, and inference engines by 127.
            scale = x.abs().amax(-1, keepdim=True) / 127
        else:
            # Version 0.10.2 finds a token's scale only in this shape.
            x = x.reshape(1, -1, 1, shape[-1]) if args.strategy == "token" else x
            scale, _ = compute_dynamic_scales_and_zp(x, args, module=layers[key])
        rounded = fake_quantize(x, scale, torch.zeros_like(scale), args).view(shape)
        return rounded.clamp(min=-127 * scale) if args.type == "int" else rounded

    return round_input if any(args_of.values()) else None


def kv_rounding(attention, args):
    def round_kv(keys, values):
        pairs = ((keys, attention.k_scale.float()), (values, attention.v_scale.float()))
        return [fake_quantize(x, scale, torch.zeros_like(scale), args) for x, scale in pairs]

    return round_kv


def layout_of(name, groups):
    if len(groups) > 1 or name.endswith("-kv"):
        return None  # The library picks one for each module.
    if groups[0]["weights"]["type"] == "float":
        return "float-quantized"
    return "int-quantized" if "input_activations" in groups[0] else "pack-quantized"


def make(name, family, scheme, *ignore):
    folder = HERE / name
    model = random_model(name, family, torch.bfloat16)
    inputs = calibration_inputs(model)
    kv = calibration_kv(model) if name.endswith("-kv") else None
    groups = scheme if isinstance(scheme, list) else [{"targets": ["Linear"], **scheme}]
    config = QuantizationConfig(
        config_groups={f"group_{index}": group for index, group in enumerate(groups)},
        ignore=["lm_head", *ignore],
        kv_cache_scheme=FP8 | {"strategy": "tensor"} if kv else None,
    )
    apply_quantization_config(model, config)
    layers = {k: m for k, m in projections(model).items() if hasattr(m, "quantization_scheme")}
    for key, layer in layers.items():
        calibrate(layer, inputs[key])
    attention = model.model.layers[0].self_attn
    if kv:
        calibrate_kv_cache(attention, *kv, config.kv_cache_scheme)
    layout = layout_of(name, groups)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for layer in layers.values():  # Weights are decompressed to the type of their scales.
        layer.weight_scale.data = layer.weight_scale.float()
    compressor.decompress_model(model)
    write_expected(
        folder,
        {key: layer.weight.data for key, layer in layers.items()},
        input_rounding(folder, layers),
        kv_rounding(attention, config.kv_cache_scheme) if kv else None,
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name, *FIXTURES[name])
