"""Time one engine on one shape, and print the figures as a line of JSON.

python -m bench.comparisons.measure stepgraph qwen3-0.6b
"""

import argparse
import importlib
import json
import sys
import time
from typing import Any

from bench.harness.checkpoints import random_adapters, random_checkpoint, shape_config, shape_names
from bench.harness.workloads import (
    ENGINE_OPTIONS,
    GREEDY,
    WORKLOADS,
    Timer,
    max_model_len_for,
    usual_workloads,
)


def measure(name: str, shape: str, workloads: list[str], options: dict[str, Any]) -> dict[str, Any]:
    folder = str(random_checkpoint(shape))
    adapters = random_adapters(shape, 4, 16) if options.get("enable_lora") else []
    started = time.perf_counter()
    engine = importlib.import_module(name)
    request = importlib.import_module(f"{name}.lora.request").LoRARequest
    loras = [request(path.name, 1 + index, str(path)) for index, path in enumerate(adapters)]
    arguments = ENGINE_OPTIONS | {"max_model_len": max_model_len_for(workloads)} | options
    llm = engine.LLM(model=folder, **arguments)
    timer = Timer(llm, engine.SamplingParams, loras)
    timer.once([(16, 2)], **GREEDY)
    figures = {"start_s": time.perf_counter() - started}
    if name == "stepgraph":  # vLLM captures all its graphs before its first output
        timer.llm.warmup()
    figures["ready_s"] = time.perf_counter() - started
    for workload in workloads:
        figures[workload] = WORKLOADS[workload](timer)
        print(f"{name} {workload} {figures[workload]:.3f}", file=sys.stderr)
    if "speculative_config" in options and options.get("disable_log_stats") is False:
        figures |= {f"{x}_tokens": timer.speculation_count(x) for x in ("draft", "accepted")}

    torch = importlib.import_module("torch")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    about = {"engine": name, "version": engine.__version__, "model": shape, "device": device}
    settings = {"options": options, "max_model_len": arguments["max_model_len"]}
    return about | settings | {key: round(x, 3) for key, x in figures.items()}


def default_workloads(shape: str, options: dict[str, Any]) -> list[str]:
    longest = options.get("max_model_len") or shape_config(shape)["max_position_embeddings"]
    return usual_workloads(longest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["stepgraph", "vllm"])
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument(
        "--only", nargs="*", choices=list(WORKLOADS), help="by default, all that fit"
    )
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    args = parser.parse_args()
    workloads = default_workloads(args.shape, args.options) if args.only is None else args.only
    print(json.dumps(measure(args.engine, args.shape, workloads, args.options)))


if __name__ == "__main__":
    main()
