"""Choosing a command, and turning its failures into a line of text."""

import argparse
import os
import sys
from collections.abc import Sequence

import stepgraph
from stepgraph.argument_parser import FlexibleArgumentParser
from stepgraph.cli import bench, cache, export, generate, inspection, serve, transcribe


def main(arguments: Sequence[str] | None = None) -> int:
    parser = FlexibleArgumentParser(prog="stepgraph", description="Run and inspect LLMs.")
    parser.add_argument("--version", action="version", version=stepgraph.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, transcribe, serve, export, inspection, cache, bench):
        module.add_commands(commands)
    args = _parse(parser, arguments)
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"stepgraph: {error}", file=sys.stderr)
        return 2


def _parse(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the arguments, and collect the prompts that follow an option.

    argparse stops filling a list of positionals once an option has come before it.
    `parse_intermixed_args` would not do: in Python 3.11 it drops a `--` that precedes MODEL.
    """
    args, leftover = parser.parse_known_args(arguments)
    separator = leftover.index("--") if "--" in leftover else len(leftover)
    unknown_options = [word for word in leftover[:separator] if word.startswith("-")]
    positionals = leftover[:separator] + leftover[separator + 1 :]
    if unknown_options or (positionals and not hasattr(args, "prompts")):
        parser.error(f"unrecognized arguments: {' '.join(unknown_options or positionals)}")
    if positionals:
        args.prompts += positionals
    return args
