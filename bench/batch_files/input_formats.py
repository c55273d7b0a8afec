"""Time and peak memory of reading each input format, in a fresh process for each.

python -m bench.batch_files.input_formats --rows 20000 200000
"""

import argparse
import gzip
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stepgraph.cli.inputs.input_file import open_input

_COPY_OPTIONS = {
    "txt": "FORMAT csv, HEADER false, QUOTE ''",
    "jsonl": "FORMAT json",
    "json": "FORMAT json, ARRAY true",
    "csv": "FORMAT csv",
    "tsv": "FORMAT csv, DELIMITER '\t'",
    "parquet": "FORMAT parquet",
}


def write_input(folder: Path, suffix: str, rows: int) -> Path:
    import duckdb

    path = folder / f"input.{suffix}"
    # About 300 characters that differ from row to row, so that Parquet cannot share them.
    words = "array_to_string([md5(i || '-' || j) FOR j IN range(8)], ' ')"
    prompt = f"'Summarize this, please: ' || {words}"
    columns = f"{prompt} AS prompt" + ("" if suffix == "txt" else ", i AS id, 'news' AS topic")
    query = f"SELECT {columns} FROM range({rows}) AS numbers(i)"
    duckdb.execute(f"COPY ({query}) TO '{path}' ({_COPY_OPTIONS[suffix]})")
    return path


def compress(path: Path) -> Path:
    compressed = path.with_name(f"{path.name}.gz")
    with path.open("rb") as source, gzip.open(compressed, "wb", compresslevel=1) as target:
        shutil.copyfileobj(source, target)
    return compressed


def read(path: Path) -> dict[str, float]:
    start = time.perf_counter()
    with open_input(path, None, None, {"prompt"}) as file:
        rows = sum("prompt" in row.fields() for row in file.rows)
    seconds = time.perf_counter() - start
    # Not getrusage, whose peak includes the parent's.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {"rows": rows, "seconds": seconds, "peak_mib": int(peak) / 1024}


def measure(path: Path, rows: int) -> str:
    command = [sys.executable, "-m", "bench.batch_files.input_formats", "--read", str(path)]
    figures = json.loads(subprocess.check_output(command))
    if figures["rows"] != rows:
        raise RuntimeError(f"{path.name} gave {figures['rows']} rows of {rows}")
    return f"{figures['seconds']:.2f} s, {figures['peak_mib']:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--only", nargs="+", choices=list(_COPY_OPTIONS), default=_COPY_OPTIONS)
    parser.add_argument("--read", type=Path, help="measure this file in this process")
    args = parser.parse_args()
    if args.read:
        print(json.dumps(read(args.read)))
        return
    print("| Format |", *(f"{rows:,} rows |" for rows in args.rows))
    print("|---" * (len(args.rows) + 1) + "|")
    for suffix in args.only:
        plain, compressed = [], []
        for rows in args.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = write_input(Path(folder), suffix, rows)
                plain.append(measure(path, rows))
                compressed.append(measure(compress(path), rows))
        print(f"| {suffix} | {' | '.join(plain)} |")
        print(f"| {suffix}.gz | {' | '.join(compressed)} |", flush=True)


if __name__ == "__main__":
    main()
