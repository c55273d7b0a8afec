"""Where a step's time goes on the GPU, kernel by kernel.

python -m bench.tuning.kernel_times qwen3-0.6b --decode 1x272 32x272 --prefill 2000
"""

import argparse
import collections
import json
from collections.abc import Callable
from functools import partial

import torch

from bench.checkpoints import shape_names
from bench.decoding import advance, decoding
from bench.dummy import dummy_llm
from bench.workloads import Timer
from stepgraph import LLM, SamplingParams

_STEPS = 20


def report(title: str, work: Callable[[], object], steps: int, lines: int = 12) -> None:
    """Kernels overlap, so each is charged the time from the end of the one before to its own."""
    for _ in range(2):
        work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    spent, now = collections.defaultdict(list), 0.0
    for event in events:
        spent[event.name[:60]].append(event.time_range.end - max(now, event.time_range.start))
        now = event.time_range.end
    whole, busy = now - events[0].time_range.start, sum(map(sum, spent.values()))
    print(f"{title}: {whole / steps:.0f} us a step, {(whole - busy) / steps:.0f} of them idle")
    for name, times in sorted(spent.items(), key=lambda item: -sum(item[1]))[:lines]:
        print(f"  {sum(times) / steps:8.1f} us in {len(times) / steps:5.1f} x {name}")


def report_decode(llm: LLM, batch: int, context: int, **sampling: object) -> None:
    with decoding(llm, batch, context, **sampling) as engine:
        report(f"decode {batch}x{context} {sampling}", partial(advance, engine, _STEPS), _STEPS)


def report_prefill(llm: LLM, length: int) -> None:
    report(f"prefill {length}", partial(Timer(llm, SamplingParams).once, [(length, 1)]), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--decode", nargs="*", default=[], metavar="BATCHxCONTEXT")
    parser.add_argument("--prefill", nargs="*", type=int, default=[], metavar="TOKENS")
    parser.add_argument("--sampling", type=json.loads, default={"temperature": 0})
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    given = parser.parse_args()
    llm = dummy_llm(given.shape, **given.options)
    for size in given.decode:
        report_decode(llm, *map(int, size.split("x")), **given.sampling)
    for length in given.prefill:
        report_prefill(llm, length)


if __name__ == "__main__":
    main()
