"""Checkpoints compressed by compressed-tensors. Takes the folders to make as arguments."""

import sys

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from shared import GROUP, HERE, calibration_inputs, projections, random_model, write_expected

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
FIXTURES = {
    "ct-int4": ("llama", {"weights": INT4}),
    "ct-int4-asymmetric": ("llama", {"weights": INT4 | {"symmetric": False}}),
    "ct-int4-act-order": ("llama", {"weights": INT4 | {"actorder": "group"}}),
    "ct-int4-moe": ("qwen3_moe", {"weights": INT4}, "re:.*mlp.gate$"),
    "ct-fp8-tensor": ("llama", TENSOR),
    "ct-fp8-channel": ("llama", CHANNEL, "re:.*down_proj"),
    "ct-fp8-block": ("llama", BLOCK),
    "ct-fp8-moe": ("qwen3_moe", CHANNEL, "re:.*mlp.gate$"),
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


def make(name, family, scheme, *ignore):
    folder = HERE / name
    model = random_model(name, family, torch.bfloat16)
    inputs = calibration_inputs(model)
    groups = {"group_0": {"targets": ["Linear"], **scheme}}
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore])
    apply_quantization_config(model, config)
    layers = {k: m for k, m in projections(model).items() if hasattr(m, "quantization_scheme")}
    for key, layer in layers.items():
        calibrate(layer, inputs[key])
    layout = "pack-quantized" if scheme["weights"]["type"] == "int" else "float-quantized"
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for layer in layers.values():  # Weights are decompressed to the type of their scales.
        layer.weight_scale.data = layer.weight_scale.float()
    compressor.decompress_model(model)
    write_expected(folder, {key: layer.weight.data for key, layer in layers.items()})


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name, *FIXTURES[name])
