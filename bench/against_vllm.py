"""Time stepgraph and vLLM one after the other on this GPU, and print how they compare.

python -m bench.against_vllm qwen3-0.6b --vllm-python path/to/its/environment/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.checkpoints import shape_names
from bench.workloads import USUAL, WORKLOADS


def speedup(workload: str, ours: float, theirs: float) -> float:
    return ours / theirs if workload.endswith("_per_s") else theirs / ours


def _measure(
    python: str, engine: str, shape: str, workloads: list[str], options: str
) -> dict[str, Any]:
    process = subprocess.run(
        [python, "-m", "bench.measure", engine, shape, "--options", options, "--only", *workloads],
        cwd=Path(__file__).parents[1],
        env={"VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_NO_USAGE_STATS": "1"} | dict(os.environ),
        stdout=subprocess.PIPE,
        text=True,
    )
    for line in process.stdout.splitlines():
        if line.startswith('{"engine"'):  # whatever the status: vLLM may abort as it exits
            return json.loads(line)
    sys.exit(f"{process.stdout}\n{engine} gave no result, and exited with {process.returncode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--only", nargs="*", choices=list(WORKLOADS), default=USUAL)
    parser.add_argument("--options", default="{}", help="JSON arguments of both engines")
    parser.add_argument("--save", type=Path, help="append both results to this JSON Lines file")
    args = parser.parse_args()
    theirs = _measure(args.vllm_python, "vllm", args.shape, args.only, args.options)
    ours = _measure(sys.executable, "stepgraph", args.shape, args.only, args.options)
    if args.save:
        with args.save.open("a") as file:
            file.writelines(json.dumps(result) + "\n" for result in (theirs, ours))

    print(f"{args.shape} on {ours['device']}")
    print(f"{'':24}{'stepgraph':>12}{'vLLM ' + theirs['version']:>16}{'speed-up':>10}")
    for name in ("start_s", "ready_s", *args.only):
        ratio = speedup(name, ours[name], theirs[name])
        print(f"{name:24}{ours[name]:12,.2f}{theirs[name]:16,.2f}{ratio:10.2f}")


if __name__ == "__main__":
    main()
