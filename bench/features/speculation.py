"""What a step with three drafts costs at batch 1, on dummy weights. It says nothing of speed-ups.

python -m bench.features.speculation qwen3-8b
"""

import argparse
from pathlib import Path
from typing import Any

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import GREEDY, Timer
from stepgraph import SamplingParams

EAGLE_HEADS = Path(__file__).parents[1] / "drafts"
NEVER_ACCEPTED = {"ngram": {"temperature": 1.0}, "eagle3": GREEDY}
"""Sampling settings under which each method's drafts are rejected.

N-gram lookup cannot predict samples from flat logits. A random EAGLE head would, since it shares
the target's sampling noise, but its argmax differs from the target's.
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--long-run", type=int, default=1800, metavar="TOKENS")
    args = parser.parse_args()
    methods: dict[str, dict[str, Any]] = {"ngram": {"method": "ngram", "prompt_lookup_min": 1}}
    if (EAGLE_HEADS / args.shape).exists():
        methods["eagle3"] = {"model": EAGLE_HEADS / args.shape}

    with dummy_llm(args.shape) as llm:
        timer = Timer(llm, SamplingParams)
        plain, _ = timer.speculative_step_ms(256, **GREEDY)
        plain_long, _ = timer.speculative_step_ms(args.long_run, **GREEDY)
    print(f"plain: {plain:.3f} ms a step, and {plain_long:.3f} in a long run", flush=True)
    for name, config in methods.items():
        with dummy_llm(args.shape, speculative_config=config | {"back_off": False}) as llm:
            cost, per_step = Timer(llm, SamplingParams).speculative_step_ms(256, **GREEDY)
        print(
            f"{name}: {cost:.3f} ms, {cost / plain:.3f} times, for {per_step:.2f} tokens",
            flush=True,
        )
    for name, config in methods.items():
        with dummy_llm(args.shape, speculative_config=config) as llm:
            timer = Timer(llm, SamplingParams)
            timer.speculative_step_ms(
                64, **NEVER_ACCEPTED[name]
            )  # captures the graphs without drafts
            cost, per_step = timer.speculative_step_ms(args.long_run, **NEVER_ACCEPTED[name])
        print(
            f"{name}, backing off: {cost / plain_long:.3f} times, for {per_step:.3f} tokens a step"
        )


if __name__ == "__main__":
    main()
