"""A shape at each precision, on dummy weights.

python -m bench.features.quantized qwen3-8b
"""

import argparse
from typing import Any

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import GREEDY, Timer
from stepgraph import SamplingParams

FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
PRECISIONS: dict[str, dict[str, Any]] = {
    "16 bits": {},
    "FP8": {"quantization": "fp8"},
    "FP8 blocks": {"hf_overrides": {"quantization_config": FP8_BLOCKS}},
    "4 bits": {"hf_overrides": {"quantization_config": AWQ}},
}
BATCH_SIZES = (1, 8, 32, 128, 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--offline", action="store_true", help="also time the offline workload")
    args = parser.parse_args()
    print(f"weights (GiB); a step at batch {BATCH_SIZES} and the first token of 2,000 (ms)")
    for name, options in PRECISIONS.items():
        with dummy_llm(args.shape, **options) as llm:
            timer = Timer(llm, SamplingParams)
            figures = [
                llm.executor.engine.budget.usage["weights"] / 2**30,
                *(timer.step_ms(batch, steps=64, repeats=1, **GREEDY) for batch in BATCH_SIZES),
                timer.first_token_ms(2000),
            ]
            if args.offline:
                figures.append(timer.offline_tokens_per_s())
        print(f"{name:10}", *(f"{x:9.3f}" for x in figures), flush=True)


if __name__ == "__main__":
    main()
