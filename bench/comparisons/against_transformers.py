"""Sixteen prompts of mixed length on the CPU, beside transformers' batched `generate`.

CUDA_VISIBLE_DEVICES= python -m bench.comparisons.against_transformers
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.harness.workloads import median_seconds
from stepgraph import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 48


def main() -> None:
    words = topics["execmodel"].split()  # English that every Python has
    prompts = [" ".join(words[index : 4 + 9 * index]) for index in range(16)]
    llm = LLM(MODEL, enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def with_stepgraph() -> None:
        llm.generate(prompts, params, use_tqdm=False)

    def with_transformers() -> None:
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        tokenizer.batch_decode(model.generate(**batch, **lengths, do_sample=False))

    for run in (with_stepgraph, with_transformers):
        print(f"{run.__name__}: {median_seconds(run):.2f} s")


if __name__ == "__main__":
    main()
