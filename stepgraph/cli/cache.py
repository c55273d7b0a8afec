"""`stepgraph cache list`, `show` and `clear`."""

import argparse
import contextlib
import json
import time
from typing import Any

from stepgraph.compile.cache import READS, CompileCache


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("cache", help="list, show or clear the compile cache")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, run, about in (
        ("list", _list, "one line an entry, newest first"),
        ("show", _show, "everything that an entry's key covers"),
        ("clear", _clear, "remove all entries and kernels"),
    ):
        action = actions.add_parser(name, help=about)
        action.add_argument("--cache-dir", metavar="FOLDER", help="instead of the usual one")
        action.set_defaults(run=run)
    actions.choices["show"].add_argument("key", metavar="KEY", help="a key, or its start")


def _list(args: argparse.Namespace) -> None:
    cache = CompileCache(args.cache_dir)
    entries = cache.entries()
    print(f"{cache.folder}: {len(entries)} entries")
    for entry in entries:
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified))
        about = (entry.factors.get(name) for name in ("model class", "dtype", "mode", "device"))
        print(entry.key, written, f"{entry.size / 2**20:6.1f} MiB", *about, sep="  ")


def _show(args: argparse.Namespace) -> None:
    cache = CompileCache(args.cache_dir)
    found = [entry for entry in cache.entries() if entry.key.startswith(args.key)]
    if len(found) != 1:
        raise ValueError(f"{len(found)} keys start with {args.key!r}; see `stepgraph cache list`")
    shown = dict(vars(found[0]))
    with contextlib.suppress(KeyError):  # an entry of format 1 has no such list
        shown["reads"] = cache.read_file(found[0].key, READS).decode().splitlines()
    print(json.dumps(shown, indent=2))


def _clear(args: argparse.Namespace) -> None:
    cache = CompileCache(args.cache_dir)
    count = cache.clear()
    print(f"Removed {count} entries from {cache.folder}")
