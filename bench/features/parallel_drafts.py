"""What a step costs at batch 1 with four parallel drafts, and with two drafted in turn.

Both come from a drafter of the same size, on dummy weights. It says nothing of how many are kept.

python -m bench.features.parallel_drafts
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from bench.features.speculation import EAGLE_HEADS
from bench.harness.checkpoints import SHAPES
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import GREEDY, Timer
from stepgraph import SamplingParams

TARGET = "qwen3-8b"
DRAFTERS = {
    "pard": (SHAPES / "qwen3-0.6b", {"pard_token": 0}),
    "p-eagle-1": (EAGLE_HEADS / TARGET, {"ptd_token_id": 0}),
    "p-eagle-4": (EAGLE_HEADS / TARGET, {"ptd_token_id": 0, "num_hidden_layers": 4}),
}
"""A shape, and the fields that make it a parallel drafter. P-EAGLE is published with 4 layers."""


def step_ms(shape: Path, fields: dict[str, Any], num_drafts: int, is_parallel: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        stored = json.loads((shape / "config.json").read_text())
        Path(folder, "config.json").write_text(json.dumps(stored | fields))
        config = {
            "model": folder,
            "num_speculative_tokens": num_drafts,
            "parallel_drafting": is_parallel,
            "back_off": False,
        }
        with dummy_llm(TARGET, speculative_config=config) as llm:
            return Timer(llm, SamplingParams).speculative_step_ms(256, **GREEDY)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=DRAFTERS, default=list(DRAFTERS))
    for name in parser.parse_args().only:
        parallel = step_ms(*DRAFTERS[name], num_drafts=4, is_parallel=True)
        in_turn = step_ms(*DRAFTERS[name], num_drafts=2, is_parallel=False)
        print(
            f"{name}: {parallel:.3f} ms with four in parallel, {in_turn:.3f} with two in turn, "
            f"{parallel / in_turn:.3f} times",
            flush=True,
        )


if __name__ == "__main__":
    main()
