"""Search for better tiles than the rules in `stepgraph/kernels/tiles.py` give.

python -m bench.tuning.tune qwen3-0.6b opt-125m --save trials.jsonl
python -m bench.tuning.tune qwen3-8b:4 --cases 1 32    # with 4-bit weights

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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

import torch
import triton
from triton.runtime.errors import OutOfResources

from bench.checkpoints import shape_config
from bench.tuning.layer_chain import LayerChain, Rows
from bench.tuning.sparse_chain import SparseChain
from stepgraph.kernels import tiles
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.tiles import DecodeTiles, DotTiles, PrefillTiles, ReductionTiles

PROJECTIONS = ("up", "down", "qkv", "out")
_DECODE_CUTS = ((32, 1), (32, 2), (64, 2), (64, 4), (128, 4))


def _uneven(count: int, width: int = 1) -> Rows:
    lengths = random.Random(0).choices(range(150, 1700), k=count)
    return [(length, width) for length in sorted(lengths, reverse=True)]


CASES: dict[str, tuple[Rows, tuple[str, ...]]] = {
    "1": ([(300, 1)], ("decode", *PROJECTIONS)),
    "8": ([(300, 1)] * 8, ("decode", *PROJECTIONS)),
    "32": ([(300, 1)] * 32, ("decode", *PROJECTIONS)),
    **{str(count): ([(60, 1)] * count, PROJECTIONS) for count in (64, 128, 256)},
    "drafts": ([(300, 4)], ("spans", *PROJECTIONS)),
    "drafts-16": (_uneven(16, 4), ("spans",)),
    "long": ([(16000, 1)], ("decode",)),
    "uneven-48": (_uneven(48), ("decode",)),
    "uneven-160": (_uneven(160), ("decode",)),
    "prompt": ([(0, 2048)], ("prefill", "up", "down")),
}


def _chain(name: str, layers: int | None = None) -> LayerChain:
    shape, _, bits = name.partition(":")
    config = shape_config(shape)
    kind = SparseChain if "num_experts_per_tok" in config else LayerChain
    return kind(config, layers, int(bits or 16))


def _reductions(weight: Weight, gated: bool) -> Iterator[ReductionTiles]:
    for count, warps in itertools.product((1, 2, 4, 8, 16, 32), (2, 4, 8)):
        registers = count * triton.next_power_of_2(weight.inputs) * weight.bits // (1024 * warps)
        if registers in ((8, 16, 32, 64, 128) if weight.bits >= 16 else (8, 16, 32)) and (
            count > 1 or not gated
        ):
            programs = (264, 396, 528, 792, 2**30) if weight.bits == 4 else (2**30,)
            rounds = {triton.cdiv(weight.lines, count * x) for x in programs}
            yield from (ReductionTiles(count, warps, x) for x in sorted(rounds))


def _streaming_tiles(heights: Iterable[int], splits: Iterable[int]) -> Iterator[DotTiles]:
    """For experts and packed weights."""
    for height, width, (depth, stages), count in itertools.product(
        heights, (64, 128), ((64, 4), (128, 3), (128, 4), (256, 3)), splits
    ):
        if (height + width) * depth * stages <= 100_000:
            yield DotTiles(height, width, depth, stages, count, 8 if height * width > 8192 else 4)


def _product_candidates(tokens: int, lines: int, inputs: int, may_split: bool) -> Iterator[Any]:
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
    tokens, latent = sum(new for _, new in rows), chain.cached_shape[0] == 1
    if kernel in ("decode", "spans"):
        cuts = ((16, 4), (32, 4), (32, 8), (64, 4), (64, 8)) if latent else _DECODE_CUTS
        yield from (DecodeTiles(*cut, stages) for cut in cuts for stages in (3, 5, 7))
        return
    if kernel == "prefill":
        for keys, stages in itertools.product((32, 64), (2, 3, 5)):
            yield PrefillTiles(64, keys, 8 if latent else 4, stages)
        return
    projection, may_split = chain.layers[0][kernel], kernel in ("out", "down")
    weight = projection.weight
    if tokens == 1:
        yield from _reductions(weight, projection.gated)
    elif weight.data.ndim == 3:
        usual = tiles.for_experts(torch.empty(tokens, 0).half(), chain.top_k, projection).tokens
        yield from _streaming_tiles({usual, max(16, usual // 2)}, (1,))
    elif weight.bits < 16:
        yield from _streaming_tiles((min(max(16, tokens), 64),), (2, 4, 8) if may_split else (1,))
    elif tokens <= 256:
        yield from _product_candidates(tokens, weight.lines, weight.inputs, may_split)


@contextlib.contextmanager
def _using(chain: LayerChain, chosen: dict[str, Any]) -> Iterator[None]:
    names = {x.weight.data.shape: name for name, x in chain.layers[0].items()}

    def overriding(usual: Callable[..., Any], place: int) -> Callable[..., Any]:
        def rule(*arguments: Any, **keywords: Any) -> Any:
            name = names[arguments[place].weight.data.shape]
            return chosen.get(name, usual(*arguments, **keywords))

        return rule

    rules = {
        "for_product": overriding(tiles.for_product, 1),
        "for_experts": overriding(tiles.for_experts, 2),
    }
    for kind in chosen.keys() & {"decode", "prefill"}:
        rules |= {f"for_{x}{kind}": lambda *_, kind=kind: chosen[kind] for x in ("", "latent_")}
    if "spans" in chosen:
        rules["for_spans"] = lambda *_: chosen["spans"]
    with mock.patch.multiple(tiles, **rules):
        yield


def _compile_share(shapes: list[str], cases: list[str], worker: int, workers: int) -> None:
    """Fill Triton's cache. Tiles that compile to the same code go to the same worker."""
    for shape in shapes:
        chain = _chain(shape, layers=1)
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
        if not times:
            continue
        chosen[kernel] = min(times, key=times.get)
        print(f"  {times[chosen[kernel]]:.1f} us with {kernel}: {chosen[kernel]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="SHAPE[:BITS]")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--save", type=Path, default=os.devnull, help="every trial, as JSON Lines")
    given, workers = parser.parse_args(), min(16, len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        shares = [(given.shapes, given.cases, worker, workers) for worker in range(workers)]
        pool.starmap(_compile_share, shares, chunksize=1)
    with given.save.open("a") as log, torch.cuda.stream(torch.cuda.Stream()):
        for shape in given.shapes:
            chain = _chain(shape)
            for case in given.cases:
                _search(chain, shape, case, log)
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
