"""How a shape scales over this host's GPUs, on dummy weights.

python -m bench.features.scaling qwen3-8b --gpus 8
"""

import argparse

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import WORKLOADS, Timer, max_model_len_for
from stepgraph import SamplingParams

_SHOWN = ("step_b1_ms", "step_b32_ms", "first_token_2000_ms", "offline_tokens_per_s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--experts", action="store_true", help="also with expert parallelism")
    parser.add_argument("--only", nargs="*", choices=list(WORKLOADS), default=_SHOWN)
    args = parser.parse_args()
    splits = [{f"{kind}_parallel_size": args.gpus} for kind in ("tensor", "pipeline", "data")]
    if args.experts:
        splits += [split | {"enable_expert_parallel": True} for split in splits[::2]]
    for split in [{}, *splits]:
        with dummy_llm(args.shape, max_model_len=max_model_len_for(args.only), **split) as llm:
            llm.warmup()
            timer = Timer(llm, SamplingParams)
            figures = {name: round(WORKLOADS[name](timer), 2) for name in args.only}
        print(split or "one GPU", figures, flush=True)


if __name__ == "__main__":
    main()
