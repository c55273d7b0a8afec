"""Search for better tiles than the rules in `stepgraph/kernels/triton/tiles.py` give.

python -m bench.tune qwen3-0.6b opt-125m --save trials.jsonl

Kernels overlap their neighbours, so each trial times whole layers. One kernel's tiles change at a
time, and the best are kept for the next.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

import torch
import triton
from triton.runtime.errors import OutOfResources

from bench.checkpoints import shape_names
from bench.layer_chain import LayerChain, Rows
from stepgraph.kernels.triton import tiles
from stepgraph.kernels.triton.tiles import DecodeTiles, DotTiles, PrefillTiles, ReductionTiles

PROJECTIONS = ("up", "down", "qkv", "out")


def _uneven(count: int) -> Rows:
    lengths = random.Random(0).choices(range(150, 1700), k=count)
    return [(length, 1) for length in sorted(lengths, reverse=True)]


CASES: dict[str, tuple[Rows, tuple[str, ...]]] = {
    "1": ([(300, 1)], ("decode", *PROJECTIONS)),
    "8": ([(300, 1)] * 8, ("decode", *PROJECTIONS)),
    "32": ([(300, 1)] * 32, ("decode", *PROJECTIONS)),
    **{str(count): ([(60, 1)] * count, PROJECTIONS) for count in (64, 128, 256)},
    "long": ([(16000, 1)], ("decode",)),
    "uneven-48": (_uneven(48), ("decode",)),
    "uneven-160": (_uneven(160), ("decode",)),
    "prompt": ([(0, 2048)], ("prefill",)),
}


def _product_candidates(tokens: int, lines: int, inputs: int, may_split: bool) -> Iterator[Any]:
    if tokens == 1:
        for count, warps in itertools.product((1, 2, 4, 8, 16, 32), (2, 4, 8)):
            a_thread = count * triton.next_power_of_2(inputs) // (32 * warps)
            if 16 <= a_thread <= 256 and (may_split or count > 1):
                yield ReductionTiles(count, warps)
        return
    yield None
    heights = {min(max(16, tokens // parts), 128) for parts in (1, 2, 4 if tokens > 64 else 1)}
    depths = ((64, 4), (64, 8), (128, 3), (128, 5), (256, 3))
    for height, width, (depth, stages), splits in itertools.product(
        heights, (16, 32, 64, 128), depths, (1, 2, 3, 4, 6, 8) if may_split else (1,)
    ):
        programs = triton.cdiv(tokens, height) * lines // width * splits
        fits = (height + width) * depth * stages <= 100_000 and 2 * width >= height
        if fits and 60 <= programs <= (400 if may_split else 800) and not inputs % (splits * depth):
            yield DotTiles(height, width, depth, stages, splits)


def candidates(chain: LayerChain, rows: Rows, kernel: str) -> Iterator[Any]:
    if kernel == "decode":
        for keys, warps in ((32, 1), (32, 2), (64, 2), (64, 4), (128, 4)):
            yield from (DecodeTiles(keys, warps, stages) for stages in (3, 5, 7))
    elif kernel == "prefill":
        for keys, stages in itertools.product((32, 64), (2, 3, 5)):
            yield PrefillTiles(64, keys, 4, stages)
    else:
        shape = chain.layers[0][kernel].weight.shape
        yield from _product_candidates(len(rows), *shape, may_split=kernel in ("out", "down"))


@contextlib.contextmanager
def _using(chain: LayerChain, chosen: dict[str, Any]) -> Iterator[None]:
    usual, names = tiles.for_product, {x.weight.shape: name for name, x in chain.layers[0].items()}

    def for_product(tokens: int, projection: Any, may_split: bool) -> Any:
        return chosen.get(names[projection.weight.shape], usual(tokens, projection, may_split))

    rules = {f"for_{x}": lambda *_, x=x: chosen[x] for x in ("decode", "prefill") if x in chosen}
    with mock.patch.multiple(tiles, for_product=for_product, **rules):
        yield


def _compile_share(shapes: list[str], cases: list[str], worker: int, workers: int) -> None:
    """Fill Triton's cache. Tiles that compile to the same code go to the same worker."""
    for shape in shapes:
        chain = LayerChain(shape, layers=1)
        for rows, kernels in map(CASES.get, cases):
            chain.prepare(rows)
            for kernel in kernels:
                for choice in filter(None, candidates(chain, rows, kernel)):
                    if zlib.crc32(repr((kernel == "up", choice[:4])).encode()) % workers == worker:
                        with _using(chain, {kernel: choice}), contextlib.suppress(OutOfResources):
                            chain.run()


def _search(chain: LayerChain, shape: str, case: str, log: TextIO) -> None:
    (rows, kernels), chosen = CASES[case], {}

    def trial(kernel: str, choice: Any) -> float:
        with _using(chain, chosen | {kernel: choice}):
            try:
                time = chain.microseconds_a_layer()
            except OutOfResources:
                return float("inf")
        about = {"shape": shape, "case": case, "kernel": kernel, "tiles": choice}
        print(json.dumps(about | {"us": round(time, 2)}), file=log, flush=True)
        return time

    chain.prepare(rows)
    print(f"{shape}, {case}: {chain.microseconds_a_layer():.1f} us a layer by the rules")
    for kernel in kernels:
        times = {x: trial(kernel, x) for x in candidates(chain, rows, kernel)}
        chosen[kernel] = min(times, key=times.get)
        print(f"  {times[chosen[kernel]]:.1f} us with {kernel}: {chosen[kernel]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=shape_names())
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--save", type=Path, default=os.devnull, help="every trial, as JSON Lines")
    given, workers = parser.parse_args(), min(16, len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        shares = [(given.shapes, given.cases, worker, workers) for worker in range(workers)]
        pool.starmap(_compile_share, shares, chunksize=1)
    with given.save.open("a") as log, torch.cuda.stream(torch.cuda.Stream()):
        for shape in given.shapes:
            chain = LayerChain(shape)
            for case in given.cases:
                _search(chain, shape, case, log)
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
