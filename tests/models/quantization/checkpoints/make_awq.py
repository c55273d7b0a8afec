"""Checkpoints calibrated, packed and saved by AutoAWQ."""

import torch
from awq.models.auto import AWQ_CAUSAL_LM_MODEL_MAP
from awq.utils.packing_utils import dequantize_gemm
from shared import GROUP, HERE, calibration_tokens, projections, random_model, write_expected


def make(name, family):
    model = random_model(name, family, torch.float16)
    names = list(projections(model))
    packer = AWQ_CAUSAL_LM_MODEL_MAP[family](model, family, False, model.config, None, None)
    packer.quantize(
        quant_config={"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"},
        calib_data=calibration_tokens().tolist(),
        max_calib_seq_len=64,
        apply_clip=False,  # Clipping needs a multiple of 64 rows, and v_proj has 32.
    )
    packer.save_quantized(str(HERE / name))
    weights = {}
    for key in names:
        layer = model.get_submodule(key)
        weights[key] = dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP
        ).T
    write_expected(HERE / name, weights)


if __name__ == "__main__":
    make("awq", "qwen2")
    make("awq-moe", "mixtral")
