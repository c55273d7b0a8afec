"""What a step with two MTP drafts costs for a single stream, on dummy weights.

python -m bench.comparisons.mtp_step stepgraph qwen3.5-35b-a3b-int4

Random weights say nothing of how many drafts are kept, so this times steps, and not tokens.
"""

import argparse
import importlib
import json
import statistics
from typing import Any

from bench.harness.checkpoints import SHAPES, shape_names
from bench.harness.workloads import ENGINE_OPTIONS, GREEDY, Timer


def engine_options(engine: str, shape: str, num_drafts: int) -> dict[str, Any]:
    options = ENGINE_OPTIONS | {
        "model": str(SHAPES / shape),
        "load_format": "dummy",
        "language_model_only": True,
        "max_num_seqs": 1,
        "disable_log_stats": False,  # vLLM counts accepted tokens only then
    }
    if engine == "vllm":
        options["gdn_prefill_backend"] = "triton"
    if num_drafts:
        drafts: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": num_drafts}
        if engine == "stepgraph":
            drafts["back_off"] = False
        options["speculative_config"] = drafts
        options["compilation_config"] = {"compile_sizes": [1 + num_drafts]}
    return options


def median_step_ms(timer: Timer) -> float:
    return statistics.median(timer.speculative_step_ms(256, **GREEDY)[0] for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["stepgraph", "vllm"])
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--drafts", type=int, default=2, help="0 times a plain step")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    args = parser.parse_args()
    engine = importlib.import_module(args.engine)
    llm = engine.LLM(**engine_options(args.engine, args.shape, args.drafts) | args.options)
    print(f"{median_step_ms(Timer(llm, engine.SamplingParams)):.3f} ms a step")


if __name__ == "__main__":
    main()
