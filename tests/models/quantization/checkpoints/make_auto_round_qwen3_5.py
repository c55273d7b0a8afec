"""A Qwen3.5 MoE in Qwen's layout, with its MTP head, packed and saved by AutoRound."""

import shutil
import tempfile
import zlib
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from make_auto_round import dequantized
from shared import EXPERTS, GROUP, HERE, SIZES, random_matrix, store, stored, write_expected
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

NAME = "auto-round-qwen3.5"
TEXT = (
    SIZES
    | EXPERTS
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "tie_word_embeddings": False,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    }
)
VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "out_hidden_size": SIZES["hidden_size"],
}
SIXTEEN_BITS = {name: {"bits": 16} for name in ("in_proj_a", "in_proj_b", "shared_expert_gate")}
ATTENTION_LAYER = "model.language_model.layers.1."


def save_source(folder):
    """As Qwen publishes it: stacked experts, two kinds of float32 weights, and `mtp.*`."""
    config = AutoConfig.for_model("qwen3_5_moe", text_config=TEXT, vision_config=VISION)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, save_original_format=False)
    shapes = {key: x.shape for key, x in stored(folder).items()}
    for key, shape in list(shapes.items()):
        shapes[key.replace(ATTENTION_LAYER, "mtp.layers.0.")] = shape
    size = TEXT["hidden_size"]
    shapes["mtp.fc.weight"] = (size, 2 * size)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"mtp.{norm}.weight"] = (size,)

    torch.manual_seed(zlib.crc32(NAME.encode()))
    tensors = {}
    for key, shape in shapes.items():
        if key.endswith("A_log"):
            tensors[key] = torch.empty(shape).uniform_(-4, 0)
        elif key.endswith("linear_attn.norm.weight"):
            tensors[key] = 1 + 0.15 * torch.randn(shape)
        elif len(shape) > 1 and shape[-1] % GROUP == 0:
            tensors[key] = random_matrix(shape).bfloat16()
        else:
            tensors[key] = (0.3 * torch.randn(shape)).bfloat16()
    store(folder, tensors)


def dequantized_layers(tensors):
    weights = {}
    for name in (key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")):
        packed = {suffix: tensors[f"{name}.{suffix}"] for suffix in ("qweight", "qzeros", "scales")}
        num_words, num_outputs = packed["qweight"].shape
        layer = QuantLinear(4, GROUP, 8 * num_words, num_outputs, bias=False)
        layer.load_state_dict(packed, strict=False)
        weights[name] = dequantized(layer)
    return weights


def make():
    torch.set_grad_enabled(False)
    folder = HERE / NAME
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as output:
        save_source(Path(source))
        model = AutoModelForImageTextToText.from_pretrained(source)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
        quantizer = AutoRound(
            model,
            tokenizer,
            bits=4,
            group_size=GROUP,
            sym=True,
            iters=0,
            disable_opt_rtn=True,
            layer_config=SIXTEEN_BITS,
            device_map="cpu",
        )
        _, saved = quantizer.quantize_and_save(output, format="auto_round:auto_gptq")
        folder.mkdir(exist_ok=True)
        for path in [Path(saved, "config.json"), *Path(saved).glob("model*")]:
            shutil.copy(path, folder)
    write_expected(folder, dequantized_layers(stored(folder)))


if __name__ == "__main__":
    make()
