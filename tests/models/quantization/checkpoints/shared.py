"""The random models that get quantized, and the logits expected of a quantized checkpoint."""

import json
import re
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

HERE = Path(__file__).parent
VOCAB = 96
GROUP = 32
SIZES = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 128,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 128},
    "qwen3_moe": {**EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 32,
        "v_head_dim": 16,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "n_group": 2,
        "topk_group": 1,
    },
}
UNQUANTIZED = ("embed_tokens", "lm_head", "gate", "shared_expert_gate")


def factors(*shape):
    return torch.empty(shape).uniform_(-0.5, 0.5).exp()


def random_matrix(shape):
    """Normal weights whose size differs by row, by group of columns and by square block."""
    *stack, rows, columns = shape
    groups = columns // GROUP
    blocks = factors(*stack, -(-rows // GROUP), groups).repeat_interleave(GROUP, -2)
    size = factors(*stack, rows, 1) * factors(*stack, rows, groups) * blocks[..., :rows, :]
    return 0.15 * torch.randn(shape) * size.repeat_interleave(GROUP, -1)


def random_model(name, family, dtype):
    """Seeds torch from the fixture's name and makes a random model."""
    torch.set_grad_enabled(False)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, torch_dtype=dtype).eval()
    model.config.architectures = [type(model).__name__]
    torch.manual_seed(zlib.crc32(name.encode()))
    for key, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.copy_(random_matrix(tensor.shape))
        else:
            tensor.normal_(0 if key.endswith("bias") else 1, 0.15)
    return model


def projections(model):
    """The linears to quantize, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name.split(".")[-1] not in UNQUANTIZED
    }


def calibration_tokens():
    return torch.randint(2, VOCAB, (16, 64))


def calibration_inputs(model):
    """What each projection receives on random tokens, as rows."""
    inputs = {}

    def record(name):
        return lambda _, args: inputs.update({name: args[0].flatten(0, -2)})

    hooks = [m.register_forward_pre_hook(record(n)) for n, m in projections(model).items()]
    model(calibration_tokens())
    for hook in hooks:
        hook.remove()
    return inputs


def calibration_kv(model):
    """The keys and values that the first layer caches on random tokens."""
    layer = model(calibration_tokens(), use_cache=True).past_key_values.layers[0]
    return layer.keys, layer.values


def stored(folder):
    return load_file(folder / "model.safetensors")


def store(folder, tensors):
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def merged_input_scales(folder):
    """Each projection's static scale: the largest among those that run as one GEMM."""

    def gemm(name):
        name = re.sub(r"experts\.\d+", "experts", name)
        return re.sub(r"(gate|up)_proj", "gate_up_proj", re.sub(r"[qkv]_proj", "qkv_proj", name))

    scales = {
        key.removesuffix(".input_scale"): tensor.float().reshape(())
        for key, tensor in stored(folder).items()
        if key.endswith(".input_scale")
    }
    return {
        name: max(scale for other, scale in scales.items() if gemm(other) == gemm(name))
        for name in scales
    }


def write_expected(folder, dequantized, fake_quantize=None, fake_quantize_kv=None):
    """Runs the checkpoint in float32, with `dequantized[name]` as each projection's weight.

    `fake_quantize(name, x)` rounds a projection's input, and gives `w8a8_logits` too.
    `fake_quantize_kv(keys, values)` rounds those of the one layer, and gives `fp8_cache_logits`.
    """
    (folder / "generation_config.json").unlink(missing_ok=True)
    tensors = {
        key: tensor
        for key, tensor in stored(folder).items()
        if key.rpartition(".")[0] not in dequantized or (key.endswith(".bias") and tensor.any())
    }
    tensors = {key: x for key, x in tensors.items() if not key.endswith(("k_scale", "v_scale"))}
    for name, weight in dequantized.items():
        assert weight.dtype == torch.float32, name
        tensors[f"{name}.weight"] = weight
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as plain:
        store(Path(plain), {key: tensor.float() for key, tensor in tensors.items()})
        Path(plain, "config.json").write_text(json.dumps(config))
        model, problems = AutoModelForCausalLM.from_pretrained(
            plain, torch_dtype=torch.float32, output_loading_info=True
        )
        assert not any(problems.values()), problems
        tokens = torch.randint(2, VOCAB, (24,), generator=torch.Generator().manual_seed(0))
        expected = {"tokens": tokens, "logits": model(tokens[None]).logits[0]}
        if fake_quantize_kv:
            cache = RoundingCache(fake_quantize_kv)
            expected["fp8_cache_logits"] = model(tokens[None], past_key_values=cache).logits[0]
        if fake_quantize:
            round_inputs(model, dequantized, fake_quantize)
            expected["w8a8_logits"] = model(tokens[None]).logits[0]
    save_file(expected, folder / "expected.safetensors")


class RoundingCache(DynamicCache):
    def __init__(self, fake_quantize_kv):
        super().__init__()
        self.fake_quantize_kv = fake_quantize_kv

    def update(self, keys, values, *args, **kwargs):
        return super().update(*self.fake_quantize_kv(keys, values), *args, **kwargs)


def round_inputs(model, names, fake_quantize):
    def hook(name):
        return lambda _, args: fake_quantize(name, args[0]) if args[0].numel() else None

    for name in names:
        model.get_submodule(name).register_forward_pre_hook(hook(name))
