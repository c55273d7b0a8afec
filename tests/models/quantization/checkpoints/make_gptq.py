"""Checkpoints solved and packed, layer by layer, by AutoGPTQ."""

from unittest.mock import patch

import torch
from auto_gptq import BaseQuantizeConfig
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from auto_gptq.quantization import GPTQ
from shared import GROUP, HERE, calibration_inputs, projections, random_model, write_expected


def pack(linear, inputs, config):
    solver = GPTQ(linear)
    solver.quantizer.configure(config.bits, perchannel=True, sym=config.sym, mse=False)
    solver.add_batch(inputs, None)
    with patch("torch.cuda.synchronize"):  # The solver calls this even on a CPU.
        scales, zeros, g_idx = solver.fasterquant(
            percdamp=config.damp_percent, group_size=config.group_size, actorder=config.desc_act
        )
    # AutoGPTQ gives every packed layer a bias, of zeros where the model has none.
    layer = QuantLinear(
        config.bits, config.group_size, linear.in_features, linear.out_features, bias=True
    )
    layer.pack(linear, scales, zeros, g_idx)
    return layer


def make(name, family, bits=4, **options):
    folder = HERE / name
    model = random_model(name, family, torch.float16)
    config = BaseQuantizeConfig(bits=bits, true_sequential=False, **options)
    inputs = calibration_inputs(model)
    layers = {key: pack(linear, inputs[key], config) for key, linear in projections(model).items()}
    for key, layer in layers.items():
        model.set_submodule(key, layer)
    model.config.quantization_config = config.to_dict()
    model.save_pretrained(folder)
    config.save_pretrained(folder)
    weights = {}
    for key, layer in layers.items():
        layer.bias = None
        weights[key] = layer.float()(torch.eye(layer.infeatures)).T
    write_expected(folder, weights)


if __name__ == "__main__":
    make("gptq", "llama", group_size=GROUP, desc_act=False, sym=True)
    make("gptq-act-order", "llama", group_size=GROUP, desc_act=True, sym=False)
    make("gptq-channel", "llama", group_size=-1, desc_act=False, sym=True)
    make("gptq-moe", "qwen2_moe", group_size=GROUP, desc_act=True, sym=True)
    make("gptq-int8", "llama", bits=8, group_size=GROUP, desc_act=True, sym=False)
    make("gptq-int8-moe", "qwen2_moe", bits=8, group_size=GROUP, desc_act=False, sym=True)
