"""A shape's decode step at a short and a long context, beside its memory floor, on dummy weights.

python -m bench.features.long_context deepseek-v4-flash-4l
"""

import argparse
import json
import statistics
import time

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import GREEDY, Timer
from stepgraph import SamplingParams
from stepgraph.benchmarks.floor import decode_step_bytes

STEPS = 256


def cached_step_ms(timer: Timer, context: int) -> float:
    """One prompt again and again, so that prefix hits keep its prefill's noise out."""
    prompt = timer.prompt(context)

    def seconds(num_tokens: int) -> float:
        params = SamplingParams(max_tokens=num_tokens, ignore_eos=True, detokenize=False, **GREEDY)
        started = time.perf_counter()
        timer.llm.generate(prompt, params, use_tqdm=False)
        return time.perf_counter() - started

    seconds(16)
    seconds(16)
    return 1e3 * statistics.median(seconds(16 + STEPS) - seconds(16) for _ in range(3)) / STEPS


def measure(timer: Timer, context: int) -> dict[str, float]:
    return {
        "step_b1_mb": sum(decode_step_bytes(timer.llm, 1, 272)) / 1e6,
        "step_b1_ms": timer.step_ms(1, **GREEDY),
        "step_b1_long_ms": cached_step_ms(timer, context),
        # Greedy rows on dummy weights may agree on their tokens, and so on hashed experts.
        "step_b32_ms": timer.step_ms(32, steps=64, repeats=1, temperature=1.0),
        "first_token_long_ms": timer.first_token_ms(context, repeats=1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--context", type=int, default=32000)
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    args = parser.parse_args()
    options = {"max_model_len": args.context + 2 * STEPS, "max_num_seqs": 32} | args.options
    with dummy_llm(args.shape, **options) as llm:
        figures = measure(Timer(llm, SamplingParams), args.context)
    print(json.dumps({name: round(x, 3) for name, x in figures.items()}))


if __name__ == "__main__":
    main()
