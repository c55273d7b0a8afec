"""How often draft tokens are accepted on real weights, with three drafted at every step.

python -m bench.quality.acceptance
"""

import argparse
import colorsys
import inspect
import textwrap
from typing import Any

from stepgraph import LLM, SamplingParams
from stepgraph.metrics import Counter, Vector

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "What should I cook with potatoes, leeks and cream?",
    "Explain compound interest with an example.",
    "Summarize the causes of the French Revolution.",
]
_LETTER = (
    "Dear Ms. Alvarez, thank you for your order of 12 March. The two oak tables will be delivered "
    "on Tuesday between nine and noon. Our driver will call you an hour before he arrives. If "
    "Tuesday does not suit you, please reply to this message and we will find another day."
)
EDITS = [
    f"Repeat this letter, but change Tuesday to Friday:\n\n{_LETTER}",
    f"Correct the spelling, and change nothing else:\n\n{_LETTER.replace('ll', 'l')}",
    f"Rename the function to to_yiq:\n\n{inspect.getsource(colorsys.rgb_to_yiq)}",
    f"Add type hints to this function:\n\n{inspect.getsource(textwrap.shorten)}",
]
_NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}
_GPT2 = {"model": "openai-community/gpt2", "use_heterogeneous_vocab": True}
RUNS: list[tuple[str, dict[str, Any], list[str], float]] = [
    ("135M drafts, questions, greedy", {"model": DRAFT}, QUESTIONS, 0),
    ("135M drafts, questions, temperature 0.8", {"model": DRAFT}, QUESTIONS, 0.8),
    ("GPT-2 drafts, questions, greedy", _GPT2, QUESTIONS, 0),
    ("GPT-2 drafts, questions, temperature 0.8", _GPT2, QUESTIONS, 0.8),
    ("ngram of 2 to 5, edits, greedy", _NGRAM, EDITS, 0),
    ("ngram of 2 to 5, questions, greedy", _NGRAM, QUESTIONS, 0),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the runs whose names have this")
    only = parser.parse_args().only
    for name, config, prompts, temperature in RUNS:
        if only not in name:
            continue
        options = {"max_model_len": 1024, "enforce_eager": True}
        with LLM(TARGET, speculative_config=config | {"back_off": False}, **options) as llm:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            llm.chat(chats, SamplingParams(temperature=temperature, max_tokens=128), use_tqdm=False)
            metrics = [x for x in llm.get_metrics() if x.name.startswith("stepgraph:")]
        totals = {x.name.partition(":")[2]: x.value for x in metrics if isinstance(x, Counter)}
        (accepted,) = (x.values for x in metrics if isinstance(x, Vector))
        rates = ", ".join(f"{count / totals['spec_decode_num_drafts']:.0%}" for count in accepted)
        tokens = totals["generation_tokens"]
        tokens_per_step = tokens / (tokens - sum(accepted))
        print(f"{name}: accepted {rates}; {tokens_per_step:.2f} tokens a step", flush=True)


if __name__ == "__main__":
    main()
