"""`stepgraph bench latency`, `throughput` and `serve`.

stepgraph.benchmarks imports torch, so it is imported only once one of them runs.
"""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepgraph.cli.bench_options import (
    DATASET_FLAGS,
    add_latency_options,
    add_serve_options,
    add_throughput_options,
    engine_flag_values,
    flag_value,
)
from stepgraph.cli.engine_options import engine_config, load
from stepgraph.cli.extras import needing_extra
from stepgraph.config import EngineConfig
from stepgraph.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stepgraph.benchmarks.datasets import Dataset
    from stepgraph.benchmarks.engine import BenchmarkEngine


def add_commands(commands: Any) -> None:
    bench = commands.add_parser("bench", help="time a model, with the flags of `vllm bench`")
    kinds = bench.add_subparsers(required=True, metavar="KIND")
    # No abbreviations: a flag of vLLM's that we lack must not pass for a longer one of ours.
    latency = kinds.add_parser("latency", help="the time of one batch", allow_abbrev=False)
    add_latency_options(latency)
    latency.set_defaults(run=_latency)

    throughput = kinds.add_parser("throughput", help="the speed of a job", allow_abbrev=False)
    add_throughput_options(throughput)
    throughput.set_defaults(run=_throughput)

    serve = kinds.add_parser("serve", help="a running server, ours or another", allow_abbrev=False)
    add_serve_options(serve)
    serve.set_defaults(run=_serve)


def _latency(args: argparse.Namespace) -> None:
    from stepgraph.benchmarks.latency import LatencyCase, measure_latency

    case = LatencyCase(args.batch_size, args.input_len, args.output_len, _params(args))
    with _warm_engine(args, enable_prefix_caching=False) as engine:  # as in vLLM's command
        results = measure_latency(engine, case, args.num_iters_warmup, args.num_iters)
        print(f"Avg latency: {results['avg_latency']:.6f} seconds")
        for percent, seconds in results["percentiles"].items():
            print(f"{percent}% percentile latency: {seconds:.6f} seconds")
        if "floor_share" in results:
            floor = f"{results['floor_seconds']:.6f} seconds"
            print(f"Memory floor: {floor}, {results['floor_share']:.1%} of the average")
        _report(args, engine, results)
        if args.profile:
            with engine.llm.profile(args.profile):
                case.run(engine)
            print(f"Trace: {args.profile}")


def _throughput(args: argparse.Namespace) -> None:
    from stepgraph.benchmarks.throughput import ThroughputCase

    if args.lora_assignment and not args.lora_path:
        raise ValueError("--lora-assignment needs --lora-path")
    case = ThroughputCase(_dataset(args), _params(args), args.lora_assignment != "round-robin")
    with _warm_engine(args) as engine:
        if args.num_warmups:
            case.run(engine, args.num_warmups)
        results = case.run(engine, args.num_prompts)
        print(
            f"Throughput: {results['requests_per_second']:.2f} requests/s, "
            f"{results['tokens_per_second']:.2f} total tokens/s, "
            f"{results['output_tokens_per_second']:.2f} output tokens/s"
        )
        print(f"Total num prompt tokens:  {results['num_prompt_tokens']}")
        print(f"Total num output tokens:  {results['num_output_tokens']}")
        print(f"Prompt tokens from the prefix cache:  {results['num_cached_tokens']}")
        _report(args, engine, results)
        if args.profile:
            with engine.llm.profile(args.profile):
                case.run(engine, args.num_prompts)
            print(f"Trace: {args.profile}")


def _serve(args: argparse.Namespace) -> None:
    with needing_extra("serve"):
        from stepgraph.benchmarks import load_generator, serving
    from stepgraph.benchmarks.datasets import PromptSource
    from stepgraph.benchmarks.prompts import RandomPrompts
    from stepgraph.runtime.text.tokenizer import Tokenizer

    if not args.request_rate > 0:
        raise ValueError(f"--request-rate must be above 0, not {args.request_rate}")
    _require_writable(args.output_json)
    is_chat = args.backend == "openai-chat"
    base_url = args.base_url or f"http://{args.host}:{args.port}"
    path = args.endpoint or ("/v1/chat/completions" if is_chat else "/v1/completions")
    key = os.environ.get("OPENAI_API_KEY")
    url = base_url.rstrip("/") + path
    load = load_generator.LoadGenerator(url, key, args.max_concurrency, args.request_rate)

    names = {name: getattr(args, name) for name in ("model", "tokenizer", "trust_remote_code")}
    tokenizer = Tokenizer.load(EngineConfig(**names))
    prompts = RandomPrompts(len(tokenizer.wrapped), args.seed)
    fields = {"model": args.served_model_name or args.model} | args.extra_body
    if args.temperature is not None:
        fields["temperature"] = args.temperature
    source = PromptSource(prompts, tokenizer.of_transformers)
    case = serving.ServingCase(_dataset(args), source, is_chat, fields, args.seed)
    if args.num_warmups:
        case.run(load, args.num_warmups)
    results = case.run(load, args.num_prompts)
    print(serving.describe(results))
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(results, indent=2) + "\n")


def _require_writable(*paths: str | None) -> None:
    """So that it fails before the work."""
    for path in filter(None, paths):
        if Path(path).is_dir() or not Path(path).parent.is_dir():
            raise ValueError(f"cannot write {path}: it must name a file in a folder that exists")


def _params(args: argparse.Namespace) -> SamplingParams:
    return SamplingParams(n=args.n, temperature=1.0, detokenize=not args.disable_detokenize)


def _dataset(args: argparse.Namespace) -> "Dataset":
    from stepgraph.benchmarks import datasets

    name = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
    own_flags = DATASET_FLAGS[name]
    all_flags = [flag for flags in DATASET_FLAGS.values() for flag in flags]
    given = {flag: flag_value(args, flag) for flag in all_flags}
    arguments = {}
    for flag, value in given.items():
        if value is None:
            continue
        if flag not in own_flags:
            raise ValueError(f"{flag} has no meaning for the {name} dataset; leave it out")
        arguments[own_flags[flag]] = value

    if name == "random":
        return datasets.RandomDataset(**arguments)
    if name == "prefix_repetition":
        return datasets.PrefixRepetitionDataset(**arguments)
    if args.dataset_path is None:
        raise ValueError("the sharegpt dataset needs --dataset-path")
    return datasets.ShareGPTDataset(**arguments)


@contextlib.contextmanager
def _warm_engine(args: argparse.Namespace, **defaults: Any) -> Iterator["BenchmarkEngine"]:
    """It has captured all its graphs, as vLLM's engine has once it is loaded."""
    from stepgraph.benchmarks.engine import BenchmarkEngine, with_room_for_loras

    arguments = defaults | args.engine | engine_flag_values(args)
    args.engine = with_room_for_loras(arguments, args.lora_path)
    config = engine_config(args)
    if args.lora_path and (config.max_loras or 1) > len(args.lora_path):
        # vLLM would load one folder under that many ids.
        raise ValueError(
            f"--max-loras {config.max_loras} needs as many --lora-path flags: an adapter is known "
            "by its weights, so one folder cannot count as several"
        )
    _require_writable(args.output_json, args.profile)
    with load(config) as llm:
        llm.warmup()
        yield BenchmarkEngine(llm, config, args.lora_path)


def _report(args: argparse.Namespace, engine: "BenchmarkEngine", results: dict[str, Any]) -> None:
    from stepgraph.benchmarks.environment import describe_environment, summarize_environment

    environment = describe_environment(engine.config, engine.plan, engine.loras)
    print(summarize_environment(environment))
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(results | environment, indent=2) + "\n")
