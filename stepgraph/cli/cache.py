"""`stepgraph cache`: looking into the compile cache, and making room in it."""

import argparse
import contextlib
import json
import math
import re
import time
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stepgraph.compile.cache import OPTIONS, READS, REPORT, CompileCache
from stepgraph.compile.dumps.folder import HTML, DumpFolder
from stepgraph.compile.dumps.report import REPORT_VERSION, for_any_layer
from stepgraph.compile.dumps.writing import write_report
from stepgraph.compile.entries import EntryInfo

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_MAX_DIFFERENCES = 40


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("cache", help="look into the compile cache, or make room in it")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, run, keys, about in (
        ("list", _list, [], "one line an entry, most recently used first"),
        ("show", _show, ["key"], "everything that an entry's key covers"),
        ("diff", _diff, ["a", "b"], "what two entries differ in"),
        ("inspect", _inspect, ["key"], "write an entry's page, without compiling"),
        ("prune", _prune, [], "remove what was used longest ago"),
        ("clear", _clear, [], "remove everything"),
    ):
        action = actions.add_parser(name, help=about)
        for key in keys:
            action.add_argument(key, metavar=key.upper(), help="a key, or its start")
        action.add_argument("--cache-dir", metavar="FOLDER", help="instead of the usual one")
        action.set_defaults(run=run)
    inspect = actions.choices["inspect"]
    inspect.add_argument("-o", "--output", default="stepgraph-dump", metavar="FOLDER")
    prune = actions.choices["prune"]
    prune.add_argument(
        "--older-than", type=_quantity(_SECONDS), metavar="AGE", help="since last use, as in 30d"
    )
    prune.add_argument("--max-size", type=_quantity(_BYTES), metavar="SIZE", help="as in 2GB")


def _quantity(units: Mapping[str, int]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", text.lower())
        if not match or match[2] not in units:
            raise argparse.ArgumentTypeError(f"not a number with one of {', '.join(units)}")
        return float(match[1]) * units[match[2]]

    return parse


def _cache(args: argparse.Namespace) -> CompileCache:
    cache = CompileCache(args.cache_dir)
    if cache.folder.is_file():
        raise ValueError(f"{cache.folder} is a file, not a cache's folder")
    return cache


def _list(args: argparse.Namespace) -> None:
    cache = _cache(args)
    entries = cache.programs.infos()
    total = _mib(sum(item.size for item in cache.items()))
    print(f"{cache.folder}: {len(entries)} entries; {total} with kernels and tokenizers")
    rows = []
    for entry in entries:
        model = _printable(entry.summary.get("model", ""))
        times = [f"made {_date(entry.created)}", f"used {_date(entry.last_used)}"]
        about = [str(entry.factors.get(name, "")) for name in ("model class", "dtype", "device")]
        about[0] = about[0].rpartition(".")[2]
        rows.append([entry.key, model, *times, _mib(entry.size), *about])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _show(args: argparse.Namespace) -> None:
    cache = _cache(args)
    entry = _find(cache, args.key)
    print(json.dumps(vars(entry) | {"reads": list(_json_file(cache, entry, READS))}, indent=2))


def _diff(args: argparse.Namespace) -> None:
    cache = _cache(args)
    entries = [_find(cache, key) for key in (args.a, args.b)]
    for label, entry in zip("AB", entries, strict=True):
        print(f"{label}: {entry.key}  {_printable(entry.summary.get('model', ''))}")
    sections = {
        "Settings, versions and the device": [entry.factors for entry in entries],
        "Inductor's options": [_json_file(cache, entry, OPTIONS) for entry in entries],
        "What the trace read (# marks a digest)": [_json_file(cache, x, READS) for x in entries],
    }
    differences = {title: _differences(*pair) for title, pair in sections.items() if all(pair)}
    for title, lines in differences.items():
        if lines:
            print(f"\n{title}", *lines[:_MAX_DIFFERENCES], sep="\n  ")
        if len(lines) > _MAX_DIFFERENCES:
            print(f"  and {len(lines) - _MAX_DIFFERENCES} more")
    if not any(differences.values()):
        print("\nThey differ in nothing that they record.")


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Layers that differ alike get one line. Those with values that people can read come first."""
    ranks = {}
    for name in {**a, **b}:
        if a.get(name, ...) != b.get(name, ...):
            values = [str(x.get(name, "(not there)")) for x in (a, b)]
            line = _printable(f"{for_any_layer(name)}: {values[0]} -> {values[1]}")
            is_opaque = all(x.startswith(("#", "the same as")) for x in values)
            ranks[line] = (is_opaque, name not in a or name not in b)
    lines = sorted(ranks, key=ranks.__getitem__)
    readable = [line for line in lines if not ranks[line][0]]
    if a.keys() != b.keys() and readable != lines:
        # A digest covers the attributes that the whole trace names, so most have then changed.
        return [*readable, f"{len(lines) - len(readable)} digests, since they read other names"]
    return lines


def _inspect(args: argparse.Namespace) -> None:
    cache = _cache(args)
    report = _json_file(cache, _find(cache, args.key), REPORT)
    if report.get("version") != REPORT_VERSION:
        raise ValueError("another version of stepgraph wrote this entry; use `stepgraph inspect`")
    path = Path(args.output).expanduser()
    folder = DumpFolder(path)
    folder.start()
    write_report(folder, report)
    print(f"Open {path / HTML}")


def _prune(args: argparse.Namespace) -> None:
    limits = [args.older_than, args.max_size]
    if limits == [None, None]:
        raise ValueError("prune needs --older-than or --max-size")
    cache = _cache(args)
    removed = cache.prune(*(math.inf if limit is None else limit for limit in limits))
    freed = _mib(sum(item.size for item in removed))
    print(f"Removed {len(removed)} entries, kernels and tokenizers ({freed}) from {cache.folder}")


def _clear(args: argparse.Namespace) -> None:
    cache = _cache(args)
    count = cache.clear()
    print(f"Removed {count} entries from {cache.folder}")


def _find(cache: CompileCache, start: str) -> EntryInfo:
    found = [entry for entry in cache.programs.infos() if entry.key.startswith(start)]
    if len(found) != 1:
        raise ValueError(f"{len(found)} keys start with {start!r}; see `stepgraph cache list`")
    return found[0]


def _json_file(cache: CompileCache, entry: EntryInfo, name: str) -> Any:
    """Empty for an entry of another format, which has no such file."""
    try:
        with contextlib.suppress(KeyError):
            return json.loads(cache.programs.read_file(entry.key, name))
    except zipfile.BadZipFile as error:
        raise ValueError(f"the entry {entry.key} is damaged: {error}") from None
    return {}


def _printable(text: str) -> str:
    """A checkpoint's names must not send commands to the terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]


def _date(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_time))


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
