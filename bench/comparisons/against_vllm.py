"""Time stepgraph and vLLM one after the other on this GPU, and print how they compare.

python -m bench.comparisons.against_vllm qwen3-0.6b --vllm-python path/to/its/environment/bin/python
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from bench.comparisons.measure import default_workloads
from bench.comparisons.ratios import speedup
from bench.harness.checkpoints import shape_names
from bench.harness.engine_process import figures_from
from bench.harness.workloads import WORKLOADS


def _measure(
    python: str, engine: str, shape: str, workloads: list[str], options: dict[str, Any]
) -> dict[str, Any]:
    arguments = [engine, shape, "--options", json.dumps(options), "--only", *workloads]
    return figures_from(python, "bench.comparisons.measure", arguments, engine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument(
        "--only", nargs="*", choices=list(WORKLOADS), help="by default, all that fit"
    )
    parser.add_argument(
        "--options", type=json.loads, default={}, help="JSON arguments of both LLMs"
    )
    parser.add_argument("--vllm-options", type=json.loads, default={}, help="and of vLLM's alone")
    parser.add_argument("--save", type=Path, help="append both results to this JSON Lines file")
    args = parser.parse_args()
    workloads = default_workloads(args.shape, args.options) if args.only is None else args.only
    vllm_options = args.options | args.vllm_options
    theirs = _measure(args.vllm_python, "vllm", args.shape, workloads, vllm_options)
    ours = _measure(sys.executable, "stepgraph", args.shape, workloads, args.options)
    if args.save:
        with args.save.open("a") as file:
            file.writelines(json.dumps(result) + "\n" for result in (theirs, ours))

    print(f"{args.shape} on {ours['device']}")
    print(f"{'':24}{'stepgraph':>12}{'vLLM ' + theirs['version']:>16}{'speed-up':>10}")
    for name in ("start_s", "ready_s", *workloads):
        ratio = speedup(name, ours[name], theirs[name])
        print(f"{name:24}{ours[name]:12,.2f}{theirs[name]:16,.2f}{ratio:10.2f}")


if __name__ == "__main__":
    main()
