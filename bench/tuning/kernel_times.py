"""Where a step's time goes on the GPU, kernel by kernel.

python -m bench.tuning.kernel_times qwen3-0.6b --decode 1x272 32x272 --prefill 2000
"""

import argparse
import collections
import json
from collections.abc import Callable
from functools import partial

import torch

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_engine
from bench.harness.workloads import Timer
from stepgraph import LLM, SamplingParams
from stepgraph.benchmarks.decode import decoding
from stepgraph.benchmarks.engine import BenchmarkEngine

_DECODE_STEPS = 20
_WARM_UPS = 2
_KERNELS_SHOWN = 12


def report(title: str, work: Callable[[], object], num_steps: int) -> None:
    """Profile `work`, and print the kernels that take the most time.

    With PDL kernels overlap, so each is charged only the time after the previous one has ended.
    """
    for _ in range(_WARM_UPS):
        work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)

    times_by_kernel = collections.defaultdict(list)
    previous_end = 0.0
    for event in events:
        start = max(previous_end, event.time_range.start)
        times_by_kernel[event.name[:60]].append(event.time_range.end - start)
        previous_end = event.time_range.end
    elapsed = previous_end - events[0].time_range.start
    idle = elapsed - sum(sum(times) for times in times_by_kernel.values())

    print(f"{title}: {elapsed / num_steps:.0f} us a step, {idle / num_steps:.0f} of them idle")
    slowest_first = sorted(times_by_kernel.items(), key=lambda item: -sum(item[1]))
    for name, times in slowest_first[:_KERNELS_SHOWN]:
        print(f"  {sum(times) / num_steps:8.1f} us in {len(times) / num_steps:5.1f} x {name}")


def report_decode(
    engine: BenchmarkEngine, batch_size: int, context_len: int, **sampling: object
) -> None:
    title = f"decode {batch_size}x{context_len} {sampling}"
    prompts = engine.prompts.batch([context_len] * batch_size)
    with decoding(engine, prompts, (_WARM_UPS + 1) * _DECODE_STEPS, **sampling) as batch:
        report(title, partial(batch.run_steps, _DECODE_STEPS), _DECODE_STEPS)


def report_prefill(llm: LLM, prompt_len: int) -> None:
    prefill = partial(Timer(llm, SamplingParams).once, [(prompt_len, 1)])
    report(f"prefill {prompt_len}", prefill, num_steps=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--decode", nargs="*", default=[], metavar="BATCHxCONTEXT")
    parser.add_argument("--prefill", nargs="*", type=int, default=[], metavar="TOKENS")
    parser.add_argument("--sampling", type=json.loads, default={"temperature": 0})
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    args = parser.parse_args()
    with dummy_engine(args.shape, **args.options) as engine:
        for size in args.decode:
            batch_size, context_len = map(int, size.split("x"))
            report_decode(engine, batch_size, context_len, **args.sampling)
        for prompt_len in args.prefill:
            report_prefill(engine.llm, prompt_len)


if __name__ == "__main__":
    main()
