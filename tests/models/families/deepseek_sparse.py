"""DeepSeek-V4 checkpoints with an MTP head or in the published layout, and the head's oracle."""

import re
import shutil
import types

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.checkpoints import VARIANTS, edit_config, reference_model, save_checkpoint

FAMILY, FIELDS = VARIANTS["deepseek-v4"]
QUANTIZATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
}


def published_name(saved):
    """transformers saves nearly all tensors under DeepSeek's names."""
    name = saved.removeprefix("model.").replace(".attn.norm.", ".attn.kv_norm.")
    name = name.replace("hc_head.hc_", "hc_head_")
    return name.replace("embed_tokens.", "embed.").replace("lm_head.", "head.")


def save_with_mtp_head(folder):
    """The head's layer is the one layer of the model in `head`, which transformers can run."""
    save_checkpoint("deepseek-v4", folder)
    one_layer = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    head = save_checkpoint((FAMILY, FIELDS | one_layer), folder / "head", seed=1)
    tensors = {published_name(k): x for k, x in load_file(folder / "model.safetensors").items()}
    for saved, tensor in load_file(head / "model.safetensors").items():
        name = published_name(saved).removeprefix("layers.0.")
        if name not in ("embed.weight", "head.weight"):
            tensors[f"mtp.0.{name}"] = tensor
    generator = torch.Generator().manual_seed(2)
    size = len(tensors["norm.weight"])
    for name in "eh":
        tensors[f"mtp.0.{name}norm.weight"] = 1 + torch.randn(size, generator=generator) / 5
        tensors[f"mtp.0.{name}_proj.weight"] = torch.randn(size, size, generator=generator) / 8
    shutil.copytree(folder, folder / "target", ignore=shutil.ignore_patterns("head"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _last_streams(model, tokens, first_streams=None):
    """The last layer's output. `first_streams` replaces the first layer's input."""
    layers, seen = model.model.layers, []
    hooks = [layers[-1].register_forward_hook(lambda *call: seen.append(call[2][0]))]
    if first_streams is not None:
        hooks.append(layers[0].register_forward_pre_hook(lambda *_: (first_streams[None],)))
    model.model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen[0]


@torch.no_grad()
def mtp_draft_logits(folder, known, drafts):
    """For the draft after `drafts`, with everything computed afresh."""
    target, head = reference_model(folder / "target"), reference_model(folder / "head")
    tensors = load_file(folder / "model.safetensors")

    def projected(name, x):
        normed = F.rms_norm(x, x.shape[-1:], tensors[f"mtp.0.{name}norm.weight"], 1e-6)
        return normed @ tensors[f"mtp.0.{name}_proj.weight"].T

    streams = _last_streams(target, known[:-1])
    for count in range(len(drafts) + 1):
        tokens = known[1:] + drafts[:count]
        embedded = projected("e", target.model.embed_tokens.weight[tokens])
        output = _last_streams(head, tokens, projected("h", streams) + embedded[:, None])[-1:]
        streams = torch.cat([streams, output])
    return target.lm_head(head.model.norm(head.model.hc_head(output[None])))[0, 0]


def save_packed(root):
    """A checkpoint in the published layout, and one of what transformers dequantizes it to."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    plain = save_checkpoint((FAMILY, FIELDS | {"moe_intermediate_size": 64}), root / "plain")
    packed = shutil.copytree(plain, root / "packed")
    tensors = load_file(plain / "model.safetensors")
    stored = {published_name(name): tensor for name, tensor in tensors.items()}
    dequantizer = Fp8Dequantize(types.SimpleNamespace())
    generator = torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        if not re.search(r"(attn\.wkv|\.w[qo]_[ab]|\.w[123])\.weight", name):
            continue
        num_rows, num_inputs = weight.shape
        if ".experts." in name:
            values = torch.randint(-128, 128, (num_rows, num_inputs // 2), generator=generator)
            values, num_scale_rows = values.char(), num_rows
        else:
            values, num_scale_rows = (weight * 20).to(torch.float8_e4m3fn), num_rows // 32
        scales = torch.randint(121, 124, (num_scale_rows, num_inputs // 32), generator=generator)
        scales = scales.byte().view(torch.float8_e8m0fnu)
        layer = published_name(name).removesuffix(".weight")
        stored |= {f"{layer}.weight": values, f"{layer}.scale": scales}
        tensors[name] = dequantizer._dequantize_one(values, scales, torch.float32)
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    return plain, edit_config(packed, quantization_config=QUANTIZATION)
