"""A `gptq_v2` checkpoint solved and packed, layer by layer, by GPTQModel."""

import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchQuantLinear
from gptqmodel.quantization import GPTQ
from shared import GROUP, HERE, calibration_inputs, projections, random_model, write_expected


def pack(linear, inputs, config):
    solver = GPTQ(linear, config)
    solver.quantizer.configure(perchannel=True)
    solver.add_batch(inputs, None)
    linear.weight.data, scales, zeros, g_idx, *_ = solver.quantize()
    layer = TorchQuantLinear(
        bits=config.bits,
        group_size=config.group_size,
        sym=config.sym,
        desc_act=config.desc_act,
        in_features=linear.in_features,
        out_features=linear.out_features,
        bias=False,
        pack_dtype=config.pack_dtype,
    )
    layer.pack(linear, scales, zeros, g_idx)
    return layer


def make(name):
    folder = HERE / name
    model = random_model(name, "llama", torch.float16)
    config = QuantizeConfig(bits=4, group_size=GROUP, desc_act=False, sym=False, format="gptq_v2")
    inputs = calibration_inputs(model)
    layers = {key: pack(linear, inputs[key], config) for key, linear in projections(model).items()}
    for key, layer in layers.items():
        model.set_submodule(key, layer)
    model.config.quantization_config = config.to_dict()
    model.save_pretrained(folder)
    config.save_pretrained(folder)
    weights = {}
    for key, layer in layers.items():
        layer.post_init()
        weights[key] = layer.float().dequantize_weight().T
    write_expected(folder, weights)


if __name__ == "__main__":
    make("gptq-v2")
