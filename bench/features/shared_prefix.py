"""A decode step with and without shared-prefix attention, on dummy weights, as a Markdown table.

python -m bench.features.shared_prefix llama-3.2-1b
"""

import argparse
import json
import random
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from bench.harness.checkpoints import shape_config, shape_names
from bench.harness.dummy import dummy_engine
from bench.harness.workloads import GREEDY
from stepgraph import LLM
from stepgraph.benchmarks.decode import decoding
from stepgraph.benchmarks.engine import BenchmarkEngine

PREFIX_LENGTHS = (256, 1000, 4000, 16000)
GROUP_SIZES = (2, 4, 16, 64, 256)
SMALL_BATCHES = (2, 8, 32)
MAX_ROWS = 256
_MAX_MODEL_LEN = 20480
_MAX_PREFIX_TOKENS = 128_000
"""Of all groups of a case together. It bounds the time spent in prefill."""
_MAX_WARM_UP_STEPS = 64
"""Rows that start early decode while the others prefill, and need room for those tokens."""

Prompts = list[dict[str, list[int]]]


@dataclass(frozen=True)
class Case:
    """A prompt is a prefix common to all rows, then its group's prefix, then its own tokens."""

    name: str
    prefix_length: int
    group_size: int
    num_rows: int
    min_own_length: int = 32
    max_own_length: int = 32
    common_length: int = 0

    @property
    def max_length(self) -> int:
        return self.common_length + self.prefix_length + self.max_own_length

    def num_cached_tokens(self, num_steps: int) -> int:
        """An upper bound on what the KV cache must hold."""
        num_groups = self.num_rows // self.group_size
        own_tokens = self.num_rows * (self.max_own_length + num_steps + _MAX_WARM_UP_STEPS)
        return self.common_length + num_groups * self.prefix_length + own_tokens


class PromptMaker:
    """Owns a run of tokens for each group number, so that cases find their prefixes cached."""

    def __init__(self) -> None:
        self._rng = random.Random(0)
        self._prefixes: dict[int, list[int]] = {}

    def prompts(self, case: Case) -> Prompts:
        prompts = []
        for group in range(case.num_rows // case.group_size):
            prefix = self._prefix(0, case.common_length) + self._prefix(group, case.prefix_length)
            for _ in range(case.group_size):
                own_length = self._rng.randint(case.min_own_length, case.max_own_length)
                prompts.append({"prompt_token_ids": prefix + self._tokens(own_length)})
        return prompts

    def _prefix(self, group: int, length: int) -> list[int]:
        tokens = self._prefixes.setdefault(group, [])
        tokens += self._tokens(max(0, length - len(tokens)))
        return tokens[:length]

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(10, 30000), k=count)


def all_cases(max_rows: int, max_prefix_tokens: int) -> Iterator[Case]:
    def grouped(name: str, prefix_length: int, group_size: int, **lengths: int) -> Case:
        num_groups = min(max_rows // group_size, max_prefix_tokens // prefix_length)
        return Case(name, prefix_length, group_size, num_groups * group_size, **lengths)

    for prefix_length in PREFIX_LENGTHS:
        for group_size in GROUP_SIZES:
            yield grouped("groups", prefix_length, group_size)
    for prefix_length in PREFIX_LENGTHS:
        for num_rows in SMALL_BATCHES:
            yield Case("small batch", prefix_length, num_rows, num_rows)
    yield grouped("ragged", 1000, 16, min_own_length=1, max_own_length=500)
    yield grouped("ragged", 4000, 64, min_own_length=1, max_own_length=500)
    yield grouped("two levels", 1000, 16, common_length=4000)
    for num_rows in sorted({1, 32, max_rows}):
        yield Case("nothing shared", 0, 1, num_rows, min_own_length=256, max_own_length=256)


def step_ms(engine: BenchmarkEngine, prompts: Prompts, num_steps: int) -> float:
    """The median of three parts of the run, so that one pause of the host does not count."""
    part_steps = max(1, num_steps // 3)
    with decoding(engine, prompts, 3 * part_steps, **GREEDY) as batch:
        return 1e3 * statistics.median(batch.step_seconds(part_steps) for _ in range(3))


def measure(
    plain: BenchmarkEngine, sharing: BenchmarkEngine, prompts: Prompts, num_steps: int
) -> dict[str, float]:
    without_ms = step_ms(plain, prompts, num_steps)
    attended = -_counter(sharing.llm, "decode_kv_tokens")
    saved = -_counter(sharing.llm, "shared_prefix_saved_tokens")
    with_ms = step_ms(sharing, prompts, num_steps)
    attended += _counter(sharing.llm, "decode_kv_tokens")
    saved += _counter(sharing.llm, "shared_prefix_saved_tokens")
    return {"without_ms": without_ms, "with_ms": with_ms, "reads_saved": saved / attended}


def _counter(llm: LLM, name: str) -> int:
    return sum(x.value for x in llm.get_metrics() if x.name == f"stepgraph:{name}")


def _table_row(case: Case, figures: dict[str, float]) -> str:
    prefix = f"{case.prefix_length:,}"
    if case.common_length:
        prefix = f"{case.common_length:,} + {prefix}"
    own = str(case.max_own_length)
    if case.min_own_length < case.max_own_length:
        own = f"{case.min_own_length} to {own}"
    cells = [
        case.name,
        prefix,
        str(case.group_size),
        str(case.num_rows),
        own,
        f"{figures['without_ms']:.2f}",
        f"{figures['with_ms']:.2f}",
        f"{figures['without_ms'] / figures['with_ms']:.2f}",
        f"{figures['reads_saved']:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def sweep(
    plain: BenchmarkEngine, sharing: BenchmarkEngine, num_steps: int
) -> Iterator[tuple[Case, dict[str, float]]]:
    """Leaves out the cases that the engines have no room for."""
    scheduler = sharing.local_engine.core.scheduler
    limits = scheduler.limits
    capacity = scheduler.pool.num_blocks * limits.block_size
    max_length = limits.max_model_len - num_steps - _MAX_WARM_UP_STEPS
    maker = PromptMaker()
    for case in all_cases(limits.max_num_seqs, min(_MAX_PREFIX_TOKENS, capacity // 2)):
        has_room = case.num_cached_tokens(num_steps) <= capacity and case.max_length <= max_length
        if has_room and 0 < case.num_rows <= limits.max_num_seqs:
            yield case, measure(plain, sharing, maker.prompts(case), num_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help=f"a folder with a config.json, or one of {shape_names()}")
    parser.add_argument("--steps", type=int, default=48, help="decode steps to time")
    parser.add_argument("--kv-cache-gib", type=float, default=20, help="for each of two engines")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON arguments of LLM")
    parser.add_argument("--save", type=Path, help="append each row to this JSON Lines file")
    args = parser.parse_args()
    shape = args.shape if args.shape in shape_names() else str(Path(args.shape).resolve())
    options: dict[str, Any] = {
        "max_model_len": min(_MAX_MODEL_LEN, shape_config(shape)["max_position_embeddings"]),
        "max_num_seqs": MAX_ROWS,
        "kv_cache_memory_bytes": int(args.kv_cache_gib * 2**30),
    }
    options |= args.options
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    about = {"model": Path(shape).name, "device": device, "options": args.options}

    with (
        dummy_engine(shape, disable_cascade_attn=True, **options) as plain,
        dummy_engine(shape, **options) as sharing,
    ):
        print("| Case | Prefix | Group | Rows | Own tokens ", end="")
        print("| Without (ms) | With (ms) | Speed-up | KV reads saved |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
        for case, figures in sweep(plain, sharing, args.steps):
            print(_table_row(case, figures), flush=True)
            if args.save:
                rounded = {name: round(value, 3) for name, value in figures.items()}
                with args.save.open("a") as file:
                    print(json.dumps(about | asdict(case) | rounded), file=file)


if __name__ == "__main__":
    main()
