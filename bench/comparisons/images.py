"""256 requests with one image each, on stepgraph and then on vLLM, at Qwen3-VL-2B's shape.

python -m bench.comparisons.images --vllm-python path/to/its/environment/bin/python
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bench.harness.checkpoints import random_checkpoint, shape_config
from bench.harness.engine_process import figures_from

PROMPT = (
    "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Describe this image.<|im_end|>\n"
    "<|im_start|>assistant\n"
)


def checkpoint_with_tokenizer(shape: str) -> Path:
    """The tokenizer has a token for each byte, Qwen's special ones, and filler."""
    folder = random_checkpoint(shape)
    if (folder / "tokenizer.json").exists():
        return folder
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    config = json.loads((folder / "config.json").read_text())
    eos = shape_config(shape)["eos_token_id"]
    special = {eos: "<|im_end|>", eos - 1: "<|im_start|>", eos - 2: "<|endoftext|>"}
    special |= {config[f"{x}_token_id"]: f"<|{x}_pad|>" for x in ("image", "video")}
    special |= {config[f"{x}_token_id"]: f"<|{x}|>" for x in ("vision_start", "vision_end")}
    tokens = dict(enumerate(sorted(ByteLevel.alphabet()))) | special
    vocab = {tokens.get(i, f"t{i}"): i for i in range(shape_config(shape)["vocab_size"])}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=[], eos_token="<|im_end|>")
    tokenizer.add_tokens(list(special.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def new_prompts(count: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    """Sides of 384 to 1,024 pixels. Each call has the same sizes and new pixels: no cache helps."""
    prompts = []
    for width, height in np.random.default_rng(0).integers(384, 1025, (count, 2)).tolist():
        coarse = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
        image = coarse.resize((width, height), Image.Resampling.BILINEAR)
        prompts.append({"prompt": PROMPT, "multi_modal_data": {"image": image}})
    return prompts


def load(name: str, folder: Path, options: dict[str, Any]) -> Any:
    limits = {"max_model_len": 4096, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    llm = importlib.import_module(name).LLM(model=str(folder), **limits | options)
    if name == "stepgraph":  # vLLM captures all its graphs as it starts
        llm.warmup()
    return llm


def measure(name: str, llm: Any, count: int, length: int) -> dict[str, Any]:
    """The median of three calls. One call warms the engine up first."""
    engine = importlib.import_module(name)
    rng = np.random.default_rng(1)

    def call() -> tuple[float, int]:
        prompts = new_prompts(count, rng)
        params = engine.SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        started = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - started
        assert all(len(output.outputs[0].token_ids) == length for output in outputs)
        return seconds, sum(len(output.prompt_token_ids) for output in outputs)

    _, num_prompt_tokens = call()
    seconds = statistics.median(call()[0] for _ in range(3))
    about = {"engine": name, "version": engine.__version__, "prompt_tokens": num_prompt_tokens}
    return about | {"seconds": seconds}


def _in_process(python: str, name: str) -> dict[str, Any]:
    arguments = [*sys.argv[1:], "--engine", name]
    return figures_from(python, "bench.comparisons.images", arguments, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-vl-2b")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--engine", choices=["stepgraph", "vllm"], help="time only this one")
    args = parser.parse_args()
    folder = checkpoint_with_tokenizer(args.shape)
    if args.engine:
        llm = load(args.engine, folder, args.options)
        print(json.dumps(measure(args.engine, llm, args.requests, args.output_tokens)))
        return

    ours = _in_process(sys.executable, "stepgraph")
    theirs = _in_process(args.vllm_python, "vllm")
    assert ours["prompt_tokens"] == theirs["prompt_tokens"]
    print(f"{args.requests} requests, {ours['prompt_tokens']:,} prompt tokens")
    print(f"stepgraph: {ours['seconds']:.2f} s")
    ratio = theirs["seconds"] / ours["seconds"]
    print(f"vLLM {theirs['version']}: {theirs['seconds']:.2f} s, {ratio:.2f} times")


if __name__ == "__main__":
    main()
