"""Output tokens a second of `stepgraph generate`, beside `llm.chat` on the same rows and engine.

python -m bench.batch_files.batch_job HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import contextlib
import csv
import json
import random
import tempfile
import time
from pathlib import Path
from unittest import mock

from stepgraph import LLM
from stepgraph.cli import generate
from stepgraph.cli.main import main as run_command

_ASKS = ["Explain", "Write a short poem about", "List three facts about", "Tell a joke about"]
_TOPICS = ["the tides", "bread", "chess", "volcanoes", "bicycles", "the moon", "rain", "owls"]


def questions(count: int) -> list[str]:
    chance = random.Random(0)
    return [f"{n}. {chance.choice(_ASKS)} {chance.choice(_TOPICS)}." for n in range(count)]


def chat_tokens_per_s(llm: LLM, prompts: list[str], max_tokens: int) -> float:
    params = llm.get_default_sampling_params()
    params.max_tokens = max_tokens
    started = time.perf_counter()
    outputs = llm.chat([[{"role": "user", "content": x}] for x in prompts], params, use_tqdm=False)
    seconds = time.perf_counter() - started
    return sum(len(output.outputs[0].token_ids) for output in outputs) / seconds


def command_tokens_per_s(llm: LLM, model: str, prompts: list[str], max_tokens: int) -> float:
    """From a CSV to JSON Lines. The time includes the model's checksum, but not the start-up."""
    with tempfile.TemporaryDirectory() as folder:
        source, results = Path(folder, "in.csv"), Path(folder, "out.jsonl")
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "prompt"), *enumerate(prompts)])
        arguments = [model, "--chat", "--max-tokens", max_tokens, "-i", source, "-o", results]
        started = time.perf_counter()
        with mock.patch.object(generate, "load", lambda _: contextlib.nullcontext(llm)):
            if run_command(["generate", *map(str, arguments)]):
                raise SystemExit("the job failed")
        seconds = time.perf_counter() - started
        with results.open() as file:
            return sum(len(json.loads(x)["outputs"][0]["token_ids"]) for x in file) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=20000)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    args = parser.parse_args()
    prompts = questions(args.rows)
    with LLM(args.model, **args.options) as llm:
        llm.warmup()
        chat_tokens_per_s(llm, prompts[:64], args.max_tokens)
        llm.reset_prefix_cache()
        chat = chat_tokens_per_s(llm, prompts, args.max_tokens)
        llm.reset_prefix_cache()
        command = command_tokens_per_s(llm, args.model, prompts, args.max_tokens)
    print(f"llm.chat {chat:,.0f}, the command {command:,.0f} tokens/s: {command / chat:.0%}")


if __name__ == "__main__":
    main()
