"""The main job on real weights, checked: chats against transformers, JSON against its schema.

python -m bench.quality.accuracy HuggingFaceTB/SmolLM2-135M-Instruct

The engine has its default settings, in bfloat16. transformers then scores the same tokens in
float32 and in bfloat16. The exit status is 1 if our logprobs are more than 1.5 times as far from
float32 as its own bfloat16 ones, on average or at the 99.9th percentile, or if any JSON is invalid.
"""

import argparse
import itertools
import json
import sys
from typing import Any

import jsonschema
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from stepgraph import LLM, RequestOutput, SamplingParams, StructuredOutputsParams

MAX_ERROR_RATIO = 1.5
TOP_K = 5
REFERENCE_BATCH = 16
REQUESTS = [
    "Explain {} to {}.",
    "Write a short poem about {} for {}.",
    "List three facts about {} that would surprise {}.",
    "Write a quiz question on {} for {}.",
    "What is a common mistake about {}? Answer as {}.",
]
TOPICS = [
    "tides", "vaccines", "inflation", "recursion", "volcanoes", "the Roman Empire", "bread",
    "black holes", "chess", "bees", "electric cars", "prime numbers", "jazz", "sleep", "glaciers",
    "databases", "coffee", "the printing press", "rainbows", "elections",
]  # fmt: skip
READERS = [
    "a child", "an engineer", "a poet", "a farmer", "a lawyer", "a nurse", "a tourist", "a pilot",
    "a historian", "a chef",
]  # fmt: skip
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 40},
        "difficulty": {"type": "integer", "minimum": 1, "maximum": 10},
        "kind": {"enum": ["science", "history", "art", "everyday"]},
        "keywords": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "required": ["topic", "difficulty", "kind", "keywords"],
    "additionalProperties": False,
}


def questions(count: int) -> list[str]:
    combinations = itertools.product(READERS, TOPICS, REQUESTS)
    return [request.format(topic, reader) for reader, topic, request in combinations][:count]


def chats(texts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in texts]


@torch.no_grad()
def reference_logprobs(name: str, dtype: torch.dtype, outputs: list[RequestOutput]) -> Tensor:
    """What transformers gives for each token that `outputs` have a logprob of, flattened."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    found = []
    for start in range(0, len(outputs), REFERENCE_BATCH):
        batch = outputs[start : start + REFERENCE_BATCH]
        rows = [torch.tensor(x.prompt_token_ids + x.outputs[0].token_ids) for x in batch]
        # Causal attention never reads padding on the right, so it needs no mask.
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        for output, logits in zip(batch, model(tokens.to(device)).logits, strict=True):
            ids = torch.tensor(output.outputs[0].logprobs.token_ids, device=device).long()
            first = len(output.prompt_token_ids) - 1
            logprobs = logits[first : first + len(ids)].float().log_softmax(-1)
            found.append(logprobs.gather(1, ids).flatten().cpu())
    return torch.cat(found)


def distances(logprobs: Tensor, exact: Tensor) -> dict[str, float]:
    errors = (logprobs - exact).abs()
    return {
        "mean": errors.mean().item(),
        "99.9%": errors.quantile(0.999).item(),
        "max": errors.max().item(),
    }


def is_valid(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def check(name: str, count: int, max_tokens: int, **engine: Any) -> bool:
    texts = questions(count)
    params = [
        SamplingParams(
            temperature=0.7 * (seed % 2), seed=seed, max_tokens=max_tokens, logprobs=TOP_K
        )
        for seed in range(len(texts))
    ]
    constraint = StructuredOutputsParams(json=SCHEMA)
    json_params = SamplingParams(temperature=0.7, max_tokens=1000, structured_outputs=constraint)
    with LLM(name, dtype="bfloat16", **engine) as llm:
        answers = llm.chat(chats(texts), params)
        records = llm.chat(
            chats([f"Classify this request as JSON: {x}" for x in texts]), json_params
        )
        llm.explain()

    ours = torch.cat([torch.tensor(x.outputs[0].logprobs.logprobs).flatten() for x in answers])
    exact = reference_logprobs(name, torch.float32, answers)
    our_errors = distances(ours, exact)
    their_errors = distances(reference_logprobs(name, torch.bfloat16, answers), exact)
    valid = sum(is_valid(x.outputs[0].text) for x in records)

    print(f"\n> {texts[0]}\n{answers[0].outputs[0].text}\n{records[0].outputs[0].text}\n")
    print(f"{len(answers)} chats, {len(ours)} logprobs. Distance from transformers in float32:")
    for statistic, error in our_errors.items():
        theirs = their_errors[statistic]
        print(f"{statistic:>6}: {error:.4f}, its bfloat16 {theirs:.4f}, ratio {error / theirs:.2f}")
    print(f"{valid} of {len(records)} JSON answers are valid")
    close = all(our_errors[x] <= MAX_ERROR_RATIO * their_errors[x] for x in ("mean", "99.9%"))
    return close and valid == len(records)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chats", type=int, default=1000, help="at most 1,000")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--engine", type=json.loads, default={}, help="other arguments of LLM")
    args = parser.parse_args()
    return 0 if check(args.model, args.chats, args.max_tokens, **args.engine) else 1


if __name__ == "__main__":
    sys.exit(main())
