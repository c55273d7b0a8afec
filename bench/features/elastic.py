"""How long elastic scaling takes under load, how long steps pause, and what it compiles.

python -m bench.features.elastic granite-1b-a400m --sizes 2 4 2 --devices 0 0 0 0
"""

import argparse
import json
import threading
import time
from pathlib import Path

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from stepgraph import LLM, SamplingParams
from stepgraph.compile.cache import CompileCache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--sizes", type=int, nargs="+", required=True)
    parser.add_argument("--devices", type=int, nargs="+")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of LLM")
    args = parser.parse_args()
    elastic = dict.fromkeys(("enable_expert_parallel", "enable_eplb", "enable_elastic_ep"), True)
    options = elastic | {"data_parallel_size": args.sizes[0], "devices": args.devices}

    started = time.perf_counter()
    with dummy_llm(args.shape, **options | args.options) as llm:
        llm.warmup()
        print(f"start with {args.sizes[0]}: {time.perf_counter() - started:.1f} s", flush=True)
        for size in args.sizes[1:]:
            before = _compiled_files()
            seconds, pause = _scale_under_load(llm, size)
            new = sorted(path.name for path in _compiled_files() - before)
            print(f"to {size}: {seconds:.1f} s, longest request {pause:.1f} s, compiled {new}")


def _scale_under_load(llm: LLM, size: int) -> tuple[float, float]:
    """Its seconds, and the most that a call of one step took meanwhile."""
    has_ended = threading.Event()
    latencies = []

    def load() -> None:
        prompts = [{"prompt_token_ids": [1, 2, 3]}] * 8
        while not (has_ended.is_set() and latencies):
            started = time.perf_counter()
            llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
            latencies.append(time.perf_counter() - started)

    thread = threading.Thread(target=load)
    thread.start()
    started = time.perf_counter()
    try:
        llm.scale_elastic_ep(size)
        seconds = time.perf_counter() - started
    finally:
        has_ended.set()
        thread.join()
    return seconds, max(latencies)


def _compiled_files() -> set[Path]:
    """Triton's kernels, and the model's programs."""
    folder = CompileCache().folder
    return {*folder.rglob("*.cubin"), *folder.rglob("program.pickle")}


if __name__ == "__main__":
    main()
