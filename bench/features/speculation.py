"""What a step with three drafts costs at batch 1, on dummy weights. It says nothing of speed-ups.

python -m bench.features.speculation qwen3-8b
"""

import argparse
from pathlib import Path
from typing import Any

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import GREEDY, Timer
from stepgraph import LLM, SamplingParams

EAGLE_HEADS = Path(__file__).parents[1] / "drafts"
NEVER_ACCEPTED = {"ngram": {"temperature": 1.0}, "eagle3": GREEDY}
"""Sampling settings under which each method's drafts are rejected.

N-gram lookup cannot predict samples from flat logits. A random EAGLE head would, since it shares
the target's sampling noise, but its argmax differs from the target's.
"""


def accepted_tokens(llm: LLM) -> int:
    return sum(getattr(x, "value", 0) for x in llm.get_metrics() if "accepted_tokens" in x.name)


def step_ms(timer: Timer, tokens: int, **sampling: Any) -> tuple[float, float]:
    """Milliseconds per step and tokens per step, from the difference of a long and a short run."""
    llm = timer.llm
    seconds = []
    steps = []
    for count in (32, 16, 16 + tokens):  # the first captures the graphs
        before = accepted_tokens(llm)
        seconds.append(timer.once([(128, count)], **sampling))
        steps.append(count - (accepted_tokens(llm) - before))
    extra_steps = steps[2] - steps[1]
    extra_seconds = seconds[2] - seconds[1]
    return 1e3 * extra_seconds / extra_steps, tokens / extra_steps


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
        plain, _ = step_ms(timer, 256, **GREEDY)
        plain_long, _ = step_ms(timer, args.long_run, **GREEDY)
    print(f"plain: {plain:.3f} ms a step, and {plain_long:.3f} in a long run", flush=True)
    for name, config in methods.items():
        with dummy_llm(args.shape, speculative_config=config | {"back_off": False}) as llm:
            cost, per_step = step_ms(Timer(llm, SamplingParams), 256, **GREEDY)
        print(
            f"{name}: {cost:.3f} ms, {cost / plain:.3f} times, for {per_step:.2f} tokens",
            flush=True,
        )
    for name, config in methods.items():
        with dummy_llm(args.shape, speculative_config=config) as llm:
            timer = Timer(llm, SamplingParams)
            step_ms(timer, 64, **NEVER_ACCEPTED[name])  # captures the graphs without drafts
            cost, per_step = step_ms(timer, args.long_run, **NEVER_ACCEPTED[name])
        print(
            f"{name}, backing off: {cost / plain_long:.3f} times, for {per_step:.3f} tokens a step"
        )


if __name__ == "__main__":
    main()
