"""Choosing a command, and turning its failures into a line of text."""

import argparse
import os
import sys
from collections.abc import Sequence

import stepgraph
from stepgraph.cli import cache, generate, inspection


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="stepgraph", description="Run and inspect LLMs.")
    parser.add_argument("--version", action="version", version=stepgraph.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, inspection, cache):
        module.add_commands(commands)
    given, rest = parser.parse_known_args(arguments)
    # argparse gives up on a list of positionals once an option has come before it.
    dashes = rest.index("--") if "--" in rest else len(rest)
    unknown, rest = (
        [x for x in rest[:dashes] if x.startswith("-")],
        rest[:dashes] + rest[dashes + 1 :],
    )
    if unknown or (rest and not hasattr(given, "prompts")):
        parser.error(f"unrecognized arguments: {' '.join(unknown or rest)}")
    if rest:
        given.prompts += rest
    try:
        return given.run(given) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"stepgraph: {error}", file=sys.stderr)
        return 2
