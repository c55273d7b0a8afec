"""Search for better tiles than the rules in the kernels' `tiles.py` files give.

python -m bench.tuning.tune qwen3-0.6b opt-125m --save trials.jsonl
python -m bench.tuning.tune qwen3-8b:int4 --cases 1 32    # see PRECISIONS in layer_chain.py

With PDL a kernel overlaps its neighbours, so each trial times whole layers. Kernels are tuned one
after another, and each keeps its best tiles while the next is tuned.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from bench.harness.checkpoints import shape_config
from bench.tuning.candidates import Tiling, candidates
from bench.tuning.layer_chain import LayerChain, Requests
from bench.tuning.moe_chain import MoEChain
from stepgraph.kernels import tiles
from stepgraph.kernels.attention import tiles as attention_tiles
from stepgraph.kernels.attention.hopper import mla_decode as hopper_mla
from stepgraph.kernels.attention.hopper import prefill as hopper
from stepgraph.kernels.linear.hopper import tiles as hopper_tiles
from stepgraph.kernels.linear.hopper.tiles import HopperTiles

PROJECTIONS = ("up", "down", "qkv", "out")
_ATTENTION_RULES = {
    "decode": ("for_decode", "for_mla_decode"),
    "prefill": ("for_prefill", "for_mla_prefill"),
    "verify": ("for_verify",),
}
"""The functions of `tiles.py` that choose each attention kernel's tiles."""


class Case(NamedTuple):
    """A step, and the kernels to tune on it."""

    requests: Requests
    kernels: tuple[str, ...]


def _uneven_contexts(num_requests: int, query_len: int = 1) -> Requests:
    lengths = random.Random(0).choices(range(150, 1700), k=num_requests)
    return [(length, query_len) for length in sorted(lengths, reverse=True)]


CASES = {
    "1": Case([(300, 1)], ("decode", *PROJECTIONS)),
    "8": Case([(300, 1)] * 8, ("decode", *PROJECTIONS)),
    "32": Case([(300, 1)] * 32, ("decode", *PROJECTIONS)),
    "64": Case([(60, 1)] * 64, PROJECTIONS),
    "128": Case([(60, 1)] * 128, PROJECTIONS),
    "256": Case([(60, 1)] * 256, PROJECTIONS),
    "drafts": Case([(300, 4)], ("verify", *PROJECTIONS)),
    "drafts-16": Case(_uneven_contexts(16, query_len=4), ("verify",)),
    "long": Case([(16000, 1)], ("decode",)),
    "uneven-48": Case(_uneven_contexts(48), ("decode",)),
    "uneven-160": Case(_uneven_contexts(160), ("decode",)),
    "prompt": Case([(0, 2048)], ("prefill", "up", "down")),
}


def _make_chain(shape_and_precision: str, layers: int | None = None) -> LayerChain:
    shape, _, precision = shape_and_precision.partition(":")
    config = shape_config(shape)
    chain_class = MoEChain if "num_experts_per_tok" in config else LayerChain
    return chain_class(config, layers, precision or "bf16")


@contextlib.contextmanager
def _override_rules(chain: LayerChain, overrides: dict[str, Tiling]) -> Iterator[None]:
    """Patch `tiles.py` so that the kernels named in `overrides` get those tiles."""
    # A rule sees only the projection, so it is recognized by its weight's shape.
    name_by_shape = {x.weight.data.shape: name for name, x in chain.layers[0].items()}

    def with_overrides(rule: Callable[..., Tiling], projection_index: int) -> Callable[..., Tiling]:
        def patched_rule(*args: Any, **kwargs: Any) -> Tiling:
            name = name_by_shape[args[projection_index].weight.data.shape]
            tiling = overrides.get(name, rule(*args, **kwargs))
            is_hopper_rule = rule.__module__ == hopper_tiles.__name__
            if isinstance(tiling, HopperTiles) == is_hopper_rule:
                return tiling
            # Hopper's GEMM runs if its rule gives tiles, whatever the portable rule gives.
            return None if is_hopper_rule else rule(*args, **kwargs)

        return patched_rule

    def always(tiling: Tiling) -> Callable[..., Tiling]:
        return lambda *args, **kwargs: tiling

    rules = {
        "for_linear": with_overrides(tiles.for_linear, projection_index=1),
        "for_experts": with_overrides(tiles.for_experts, projection_index=2),
    }
    attention_rules = {
        name: always(overrides[kernel]) if kernel in overrides else getattr(attention_tiles, name)
        for kernel, names in _ATTENTION_RULES.items()
        for name in names
    }
    hopper_rules = {
        "for_linear": with_overrides(hopper_tiles.for_linear, projection_index=1),
        "for_experts": with_overrides(hopper_tiles.for_experts, projection_index=2),
    }
    # Hopper's prefill and MLA kernels have fixed tiles, so candidates are for the portable ones.
    supports = (lambda *_: False) if "prefill" in overrides else hopper.supports
    supports_mla = (lambda *_: False) if "decode" in overrides else hopper_mla.supports
    with (
        mock.patch.multiple(tiles, **rules),
        mock.patch.multiple(attention_tiles, **attention_rules),
        mock.patch.multiple(hopper_tiles, **hopper_rules),
        mock.patch.object(hopper, "supports", supports),
        mock.patch.object(hopper_mla, "supports", supports_mla),
    ):
        yield


def _worker_for(kernel: str, tiling: Tiling, num_workers: int) -> int:
    """Candidates that compile to the same code go to the same worker, which compiles it once."""
    # Only "up" has an activation, and only Hopper's GEMM depends on split_k, the fifth field.
    code_key = (kernel, tiling) if isinstance(tiling, HopperTiles) else (kernel == "up", tiling[:4])
    return zlib.crc32(repr(code_key).encode()) % num_workers


def _precompile(shapes: list[str], cases: list[str], worker: int, num_workers: int) -> None:
    """Fill Triton's cache with this worker's share of the candidates."""
    for shape in shapes:
        chain = _make_chain(shape, layers=1)
        for case in cases:
            requests, kernels = CASES[case]
            chain.prepare(requests)
            for kernel in kernels:
                for tiling in candidates(chain, requests, kernel):
                    if tiling is None or _worker_for(kernel, tiling, num_workers) != worker:
                        continue
                    patched = _override_rules(chain, {kernel: tiling})
                    with patched, contextlib.suppress(OutOfResources):
                        chain.run()


def _search(chain: LayerChain, shape: str, case: str, log: TextIO) -> None:
    requests, kernels = CASES[case]
    best: dict[str, Tiling] = {}

    def trial(kernel: str, tiling: Tiling) -> float:
        with _override_rules(chain, best | {kernel: tiling}):
            try:
                microseconds = chain.microseconds_per_layer()
            except OutOfResources:
                return float("inf")
        record = {"shape": shape, "case": case, "kernel": kernel, "tiles": tiling}
        print(json.dumps(record | {"us": round(microseconds, 2)}), file=log, flush=True)
        return microseconds

    chain.prepare(requests)
    print(f"{shape}, {case}: {chain.microseconds_per_layer():.1f} us a layer by the rules")
    for kernel in kernels:
        times = {tiling: trial(kernel, tiling) for tiling in candidates(chain, requests, kernel)}
        if not times:
            continue
        best[kernel] = min(times, key=times.get)
        print(f"  {times[best[kernel]]:.1f} us with {kernel}: {best[kernel]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="SHAPE[:PRECISION]")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--save", type=Path, default=os.devnull, help="every trial, as JSON Lines")
    args = parser.parse_args()

    num_workers = min(16, len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(num_workers) as pool:
        tasks = [(args.shapes, args.cases, worker, num_workers) for worker in range(num_workers)]
        pool.starmap(_precompile, tasks, chunksize=1)
    with args.save.open("a") as log, torch.cuda.stream(torch.cuda.Stream()):
        for shape in args.shapes:
            chain = _make_chain(shape)
            for case in args.cases:
                _search(chain, shape, case, log)
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
