"""A shape at each precision, on dummy weights.

python -m bench.features.quantized qwen3-8b
"""

import argparse

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import GREEDY, Timer
from stepgraph import SamplingParams

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
PRECISIONS = {
    "16 bits": {},
    "float8": {"quantization": "fp8"},
    "4 bits": {"hf_overrides": {"quantization_config": AWQ}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    shape = parser.parse_args().shape
    print("weights (GiB); a step at batch 1, 32 and 128, and the first token after 2,000 (ms)")
    for name, options in PRECISIONS.items():
        with dummy_llm(shape, **options) as llm:
            timer = Timer(llm, SamplingParams)
            figures = [
                llm.executor.engine.budget.usage["weights"] / 2**30,
                timer.step_ms(1, repeats=1, **GREEDY),
                *(timer.step_ms(batch, steps=64, repeats=1, **GREEDY) for batch in (32, 128)),
                timer.first_token_ms(2000),
            ]
        print(f"{name:8}", *(f"{x:8.3f}" for x in figures), flush=True)


if __name__ == "__main__":
    main()
