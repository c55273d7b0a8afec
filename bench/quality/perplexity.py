"""Perplexity on Python's reference manual, which every installation has, at each precision.

python -m bench.quality.perplexity HuggingFaceTB/SmolLM2-135M-Instruct

The 4-bit row needs `pip install compressed-tensors`, which rounds to nearest without calibration.
"""

import argparse
import math
import statistics
import tempfile
from pydoc_data.topics import topics
from typing import Any

from stepgraph import LLM, SamplingParams

WINDOW = 512
NUM_WINDOWS = 32
GROUP_SIZE = 32


def perplexity(model: str, tokenizer: str, **options: Any) -> float:
    with LLM(
        model, tokenizer=tokenizer, max_model_len=2 * WINDOW, enforce_eager=True, **options
    ) as llm:
        text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
        ids = llm.get_tokenizer()(text, verbose=False)["input_ids"]
        starts = range(0, len(ids) - WINDOW, len(ids) // NUM_WINDOWS)[:NUM_WINDOWS]
        prompts = [{"prompt_token_ids": ids[start : start + WINDOW]} for start in starts]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = []
    for output in outputs:
        positions = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        logprobs += [position[token].logprob for token, position in positions]
    return math.exp(-statistics.fmean(logprobs))


def save_in_four_bits(name: str, folder: str) -> None:
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": GROUP_SIZE}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            extremes = layer.weight.unflatten(1, (-1, GROUP_SIZE)).aminmax(dim=2)
            scale, zero = calculate_qparams(*extremes, layer.quantization_scheme.weights)
            layer.weight_scale.data.copy_(scale)
            layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    weight_only = {"quantization": "fp8", "quantize_activations": False}
    for options in ({}, {"quantization": "fp8"}, weight_only, {"kv_cache_dtype": "fp8"}):
        print(f"{options or 'as published'}: {perplexity(name, name, **options):.2f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        save_in_four_bits(name, folder)
        print(f"4 bits in groups of {GROUP_SIZE}: {perplexity(folder, name):.2f}")


if __name__ == "__main__":
    main()
