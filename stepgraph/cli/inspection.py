"""`stepgraph compile`, `explain` and `inspect`."""

import argparse
import copy
from pathlib import Path
from typing import Any

from stepgraph.cli.engine_options import add_engine_options, engine_config, load
from stepgraph.compile.cache import REPORT, CompileCache
from stepgraph.compile.dumps.folder import HTML
from stepgraph.compile.dumps.writing import add_profile
from stepgraph.config import CUDAGraphMode, EngineConfig, checks

_DEFAULT_BATCH_SIZE = 1
_DEFAULT_CONTEXT = 128


def add_commands(commands: Any) -> None:
    for name, run, about in (
        ("compile", _compile, "fill the compile cache, so that later starts compile nothing"),
        ("explain", _explain, "say how a model will be run, and why"),
        ("inspect", _inspect, "write a page on how a model was compiled"),
    ):
        command = commands.add_parser(name, help=about)
        add_engine_options(command)
        command.set_defaults(run=run)

    inspect = commands.choices["inspect"]
    inspect.add_argument("-o", "--output", default="stepgraph-dump", metavar="FOLDER")
    group = inspect.add_argument_group("profile")
    group.add_argument("--profile", action="store_true", help="time a decode step's kernels")
    group.add_argument("--batch-size", type=int, help=f"of that step ({_DEFAULT_BATCH_SIZE})")
    group.add_argument("--context", type=int, help=f"tokens a sequence ({_DEFAULT_CONTEXT})")


def _compile(args: argparse.Namespace) -> None:
    config = engine_config(args)
    with load(config) as llm:
        llm.warmup()
        reasons = [x for rank in llm.executor.collective_rpc("why_not_cached") for x in rank]
        info = llm.executor.info
    if reasons:
        raise ValueError(f"later starts will compile again: {reasons[0]}")
    folder = CompileCache(config.compilation_config.cache_dir).folder
    if info.is_compiled:
        print(f"Compiled for {info.weights}, into {folder}")
    else:
        print(f"The model runs uncompiled, in {info.weights}. {folder} has all else that it needs")


def _explain(args: argparse.Namespace) -> None:
    with load(engine_config(args)) as llm:
        llm.warmup()
        llm.explain()


def _inspect(args: argparse.Namespace) -> None:
    config = engine_config(args)
    step = _step_to_profile(args, config)
    folder = Path(args.output).expanduser()
    dumping = copy.deepcopy(config)
    dumping.compilation_config.debug_dump_path = str(folder)
    load(dumping).close()
    print(f"Open {folder / HTML}")
    for page in sorted(folder.glob(f"*/**/{HTML}")):
        if page.with_name(REPORT).is_file():  # of another rank, a drafter or LoRA's program
            print(f"and {page}")
    if step:
        from stepgraph.benchmarks.kernel_profile import profile_decode  # it imports torch

        # In a graph, no kernel could be traced back to its piece.
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        config.compilation_config.debug_dump_path = None
        with load(config) as llm:
            add_profile(folder, *profile_decode(llm, *step))


def _step_to_profile(args: argparse.Namespace, config: EngineConfig) -> tuple[int, int] | None:
    """Its batch size and context."""
    if not args.profile:
        if args.batch_size is not None or args.context is not None:
            raise ValueError("--batch-size and --context need --profile")
        return None
    if config.world_size > 1 or config.starts_workers or config.speculative_config:
        raise ValueError("--profile times a plain decode step in one process, without drafts")
    batch_size = _DEFAULT_BATCH_SIZE if args.batch_size is None else args.batch_size
    context = _DEFAULT_CONTEXT if args.context is None else args.context
    return checks.integer("--batch-size", batch_size, 1), checks.integer("--context", context, 1)
