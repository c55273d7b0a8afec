"""Checkpoints rounded to nearest, packed and saved by AutoRound."""

import shutil
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from shared import GROUP, HERE, random_model, stored, write_expected
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

OVERRIDES = {
    "model.layers.0.self_attn.o_proj": {"bits": 16},
    "model.layers.0.mlp.down_proj": {"group_size": 64, "sym": False},
}
EIGHT_BITS = {"mlp.(gate|up)_proj": {"bits": 8}}


def dequantized(layer):
    if type(layer).__name__ == "WQLinear_GEMM":
        scales = layer.scales.float()
        return dequantize_gemm(layer.qweight, layer.qzeros, scales, 4, layer.group_size).T
    layer.bias = None
    return layer.float()(torch.eye(layer.infeatures)).T


def make(name, packing_format, sym, layer_config):
    folder = HERE / name
    model = random_model(name, "llama", torch.float16)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))  # It wants one.
    quantizer = AutoRound(
        model,
        tokenizer,
        bits=4,
        group_size=GROUP,
        sym=sym,
        iters=0,
        disable_opt_rtn=True,
        layer_config=layer_config,
        device_map="cpu",
    )
    with tempfile.TemporaryDirectory() as output:
        model, saved = quantizer.quantize_and_save(output, format=packing_format)
        folder.mkdir(exist_ok=True)
        for filename in ("config.json", "model.safetensors"):
            shutil.copy(Path(saved, filename), folder)
    tensors = stored(folder)
    model.load_state_dict(tensors, strict=False, assign=True)  # Saving freed the packed layers.
    names = [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]
    write_expected(folder, {key: dequantized(model.get_submodule(key)) for key in names})


if __name__ == "__main__":
    make("auto-round", "auto_round:auto_gptq", True, OVERRIDES | EIGHT_BITS)
    make("auto-round-awq", "auto_round:auto_awq", False, OVERRIDES)
    make("auto-round-asymmetric", "auto_round", False, EIGHT_BITS)
