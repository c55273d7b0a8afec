"""Engines on the quantized checkpoints, and edited copies of those."""

import io
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import QUANTIZED_CHECKPOINTS
from tests.engines import engine_of, greedy, run, small_llm

NAMES = sorted(path.parent.name for path in QUANTIZED_CHECKPOINTS.glob("*/config.json"))
SMALL = {"max_model_len": 64, "skip_tokenizer_init": True, "max_logprobs": -1}
TOKENS = torch.randint(2, 96, (24,), generator=torch.Generator().manual_seed(0))
"""Those of each `expected.safetensors`."""


def quantized_llm(name, **arguments):
    """`name` may be a path too."""
    return small_llm(
        QUANTIZED_CHECKPOINTS / name, **SMALL | {"max_num_batched_tokens": 23} | arguments
    )


def expected_logprobs(name):
    """By the names that `expected.safetensors` gives their logits."""
    expected = load_file(QUANTIZED_CHECKPOINTS / name / "expected.safetensors")
    assert torch.equal(expected.pop("tokens"), TOKENS)
    return {key: logits.log_softmax(-1) for key, logits in expected.items()}


def logprobs_in(output):
    found = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    return torch.tensor([[entry[token].logprob for token in sorted(entry)] for entry in found])


def logprobs_of(llm, **options):
    """Every logprob after each of `TOKENS`. The last token is a step of its own."""
    params = greedy(1, logprobs=-1, prompt_logprobs=-1)
    return logprobs_in(*run(llm, {"prompt_token_ids": TOKENS}, params, **options))


def fresh_logprobs(name, **arguments):
    with quantized_llm(name, **arguments) as llm:
        return logprobs_of(llm)


def quantized_layers(llm):
    """The `QuantizedWeight` of each layer that has one, by the last part of the layer's name."""
    modules = engine_of(llm).model.named_modules()
    return {
        path.rpartition(".")[2]: module.quantized
        for path, module in modules
        if getattr(module, "quantized", None) is not None
    }


def input_schemes(llm):
    return {name: held.input_scheme for name, held in quantized_layers(llm).items()}


def explanation(llm):
    text = io.StringIO()
    llm.explain(text)
    return text.getvalue()


def stored_tensors(name):
    return load_file(QUANTIZED_CHECKPOINTS / name / "model.safetensors")


def stored_scheme(name):
    fields = json.loads((QUANTIZED_CHECKPOINTS / name / "config.json").read_text())
    return fields["quantization_config"]


def edited(name, folder, tensors=None, **fields):
    """A copy with other tensors and other fields of config.json. None removes either."""
    shutil.copytree(QUANTIZED_CHECKPOINTS / name, folder)
    kept = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in (stored_tensors(name) | (tensors or {})).items()
        if tensor is not None
    }
    save_file(kept, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | fields
    config = {key: x for key, x in config.items() if x is not None or key not in fields}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_blocks_of_128(folder):
    """Random FP8 weights with the blocks of published checkpoints, too large to keep as a file."""
    torch.manual_seed(0)
    size = 256
    tensors = {}
    for key in stored_tensors("fp8-block"):
        if key.endswith("_proj.weight"):
            tensors[key] = torch.randn(size, size).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.empty(2, 2).uniform_(0.02, 0.1)
        elif key.endswith(("layernorm.weight", "model.norm.weight")):
            tensors[key] = torch.ones(size)
    tensors["model.embed_tokens.weight"] = 0.1 * torch.randn(96, size)
    sizes = {"hidden_size": size, "intermediate_size": size}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return edited("fp8-block", folder, tensors, quantization_config=scheme, **sizes)
