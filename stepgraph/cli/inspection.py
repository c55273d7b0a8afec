"""`stepgraph explain` and `stepgraph inspect`."""

import argparse
from pathlib import Path
from typing import Any

from stepgraph.cli.engine_options import add_engine_options, engine_config, load


def add_commands(commands: Any) -> None:
    explain = commands.add_parser("explain", help="say how a model will be run, and why")
    add_engine_options(explain)
    explain.set_defaults(run=_explain)

    inspect = commands.add_parser("inspect", help="write out each stage of a model's compilation")
    add_engine_options(inspect)
    inspect.add_argument("-o", "--output", default="stepgraph-dump", metavar="FOLDER")
    inspect.set_defaults(run=_inspect)


def _explain(args: argparse.Namespace) -> None:
    with load(engine_config(args)) as llm:
        llm.warmup()
        llm.explain()


def _inspect(args: argparse.Namespace) -> None:
    config = engine_config(args)
    config.compilation_config.debug_dump_path = args.output
    load(config).close()
    print(f"Start at {Path(args.output, 'index.md')}")
