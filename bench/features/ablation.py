"""What each pass and technique gives: the same work with one of them taken away.

python -m bench.features.ablation qwen3-0.6b
"""

import argparse
import contextlib
from typing import Any
from unittest import mock

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import GREEDY, Timer
from stepgraph import SamplingParams
from stepgraph.compile.passes import PASSES

CONFIGS: dict[str, dict[str, Any]] = {
    "nothing": {},
    **{name: {"pass_config": {name: False}} for name in PASSES},
    "all_passes": {"pass_config": dict.fromkeys(PASSES, False)},
    "dependent_launch": {},
    "running_ahead": {},
    "graphs": {"cudagraph_mode": "NONE"},
}
PATCHES = {
    "dependent_launch": ("stepgraph.kernels.pdl.architecture", lambda: 80),
    "running_ahead": ("stepgraph.runtime.planning.sizes.STEPS_IN_FLIGHT", 1),
}


def _measure(shape: str, without: str) -> str:
    options = {"compilation_config": CONFIGS[without], "kv_cache_memory_bytes": 2**31}
    patch = mock.patch(*PATCHES[without]) if without in PATCHES else contextlib.nullcontext()
    with patch, dummy_llm(shape, **options) as llm:
        timer = Timer(llm, SamplingParams)
        steps = 16 if without == "graphs" else 256
        figures = [timer.step_ms(batch, steps=steps, **GREEDY) for batch in (1, 32)]
        return "".join(f"{x:12.3f}" for x in (*figures, timer.first_token_ms(2000)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--without", nargs="+", choices=list(CONFIGS), default=list(CONFIGS))
    args = parser.parse_args()
    print(f"{'ms, without':20}{'batch 1':>12}{'batch 32':>12}{'2,000 in':>12}")
    for name in args.without:
        print(f"{name:20}{_measure(args.shape, name)}", flush=True)


if __name__ == "__main__":
    main()
