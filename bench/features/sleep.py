"""A trainer's cycle on a GPU: level-2 sleep, waking, a push of every weight, and a first token.

python -m bench.features.sleep qwen3-0.6b
"""

import argparse
import json
import statistics
import time

import psutil
import torch

from bench.harness.checkpoints import random_checkpoint, shape_names
from bench.harness.workloads import ENGINE_OPTIONS, GREEDY, Timer
from stepgraph import LLM, SamplingParams
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.runtime.weights.loading import stored_tensors


def gpu_memory_gib() -> float:
    """What the driver says is in use, so no other process may be on the GPU."""
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def cycle(timer: Timer, weights: dict[str, torch.Tensor]) -> dict[str, float]:
    llm = timer.llm
    seconds = {}
    phases = {
        "sleep": lambda: llm.sleep(2),
        "wake weights": lambda: llm.wake_up(["weights"]),
        "push one at a time": lambda: [llm.load_weights([pair]) for pair in weights.items()],
        "wake cache": lambda: llm.wake_up(["kv_cache"]),
        "first token": lambda: timer.once([(128, 1)], **GREEDY),
    }
    for name, phase in phases.items():
        started = time.perf_counter()
        phase()
        seconds[name] = time.perf_counter() - started
    return seconds | {"in all": sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--cycles", type=int, default=50)
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    args = parser.parse_args()
    folder = random_checkpoint(args.shape)
    weights = {name: x.cuda() for name, x in stored_tensors(Checkpoint(str(folder)), "auto")}
    before = gpu_memory_gib()
    llm = LLM(folder, enable_sleep_mode=True, **ENGINE_OPTIONS | args.options)
    llm.warmup()
    awake = gpu_memory_gib() - before
    timer = Timer(llm, SamplingParams)
    llm.sleep(2)
    asleep = gpu_memory_gib() - before
    print(f"{awake:.2f} GiB awake, {asleep:.2f} asleep: {1 - asleep / awake:.1%} freed", flush=True)

    cycles = []
    memory_mib = []  # after each cycle: on the GPU, and on the host
    for _ in range(1 + args.cycles):
        cycles.append(cycle(timer, weights))
        memory_mib.append((1024 * gpu_memory_gib(), psutil.Process().memory_info().rss / 2**20))
    for name in cycles[0]:
        times = [seconds[name] for seconds in cycles[1:]]
        print(f"{name}: {statistics.median(times):.3f} s, at most {max(times):.3f}")
    gpu = memory_mib[-1][0] - memory_mib[0][0]
    host = memory_mib[-1][1] - memory_mib[0][1]
    print(f"{args.cycles} cycles added {gpu:.1f} MiB on the GPU and {host:.1f} on the host")


if __name__ == "__main__":
    main()
