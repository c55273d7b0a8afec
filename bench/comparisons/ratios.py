"""Print stepgraph's latest saved figures beside vLLM's, as a Markdown table.

python -m bench.comparisons.ratios
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results" / "against_vllm.jsonl"
MODELS = {
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-8b": "Qwen3-8B",
    "opt-125m": "OPT-125m",
    "granite-1b-a400m": "Granite 1B-A400M",
    "deepseek-v2-lite": "DeepSeek-V2-Lite",
    "qwen3-30b-a3b-16l": "Qwen3-30B-A3B, 16 layers",
    "qwen3.5-0.8b": "Qwen3.5-0.8B",
    "qwen3.5-35b-a3b-16l": "Qwen3.5-35B-A3B, 16 layers",
    "nemotron-3-nano-30b-a3b-13l": "Nemotron-3-Nano, 13 layers",
    "gpt-oss-20b": "gpt-oss-20b",
}
LABELS = {
    "step_b1_ms": "decode, batch 1",
    "step_b32_ms": "decode, batch 32",
    "step_b32_nucleus_ms": "batch 32, top-k and top-p",
    "step_b32_everything_ms": "batch 32, logprobs and a penalty too",
    "first_token_128_ms": "first token, 128 in",
    "first_token_2000_ms": "first token, 2,000 in",
    "first_token_32000_ms": "first token, 32,000 in",
    "offline_tokens_per_s": "offline",
    "score_tokens_per_s": "scoring",
    "rollouts_tokens_per_s": "rollouts",
    "few_shot_tokens_per_s": "few-shot",
    "documents_tokens_per_s": "documents",
}
_SIZE_OPTIONS = {"gpu_memory_utilization", "kv_cache_memory_bytes", "max_model_len"}
"""A run with only these still counts as one at default settings."""
_SAME_WORK_OPTIONS = _SIZE_OPTIONS | {"disable_cascade_attn"}
"""A run of vLLM with these may be its best. Others, such as quantization, change the work."""

Run = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    model: str
    workload: str
    device: str
    ours: float
    beside: float  # vLLM's latest at default settings, on the same kind of GPU
    best: float  # vLLM's, on any host and GPU

    @property
    def ratio(self) -> float:
        return speedup(self.workload, self.ours, self.best)


def is_throughput(workload: str) -> bool:
    return workload.endswith("_per_s")


def speedup(workload: str, ours: float, theirs: float) -> float:
    return ours / theirs if is_throughput(workload) else theirs / ours


def load_comparisons(path: Path) -> list[Comparison]:
    """One for each row that vLLM has run on the kind of GPU that our latest run had."""
    runs = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    comparisons = []
    for model in dict.fromkeys([*MODELS, *(run["model"] for run in runs)]):
        for workload in LABELS:
            of_row = [run for run in runs if run["model"] == model and workload in run]
            ours = _runs_of(of_row, "stepgraph", _SIZE_OPTIONS)
            if not ours:
                continue
            device = ours[-1]["device"]
            beside = [x for x in _runs_of(of_row, "vllm", _SIZE_OPTIONS) if x["device"] == device]
            if not beside:
                continue
            theirs = [run[workload] for run in _runs_of(of_row, "vllm", _SAME_WORK_OPTIONS)]
            best = max(theirs) if is_throughput(workload) else min(theirs)
            figures = (ours[-1][workload], beside[-1][workload], best)
            comparisons.append(Comparison(model, workload, device, *figures))
    if not comparisons:
        raise SystemExit(f"{path} has no row that both engines ran on one kind of GPU")
    return comparisons


def _runs_of(runs: list[Run], engine: str, allowed_options: set[str]) -> list[Run]:
    return [x for x in runs if x["engine"] == engine and set(x["options"]) <= allowed_options]


def _ratio_cell(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}, slower**"


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 99.95 else f"{value:#.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    print("| Model | Workload | GPU | stepgraph | vLLM beside it | Speed-up ", end="")
    print("| vLLM's best | Speed-up over that |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    previous_model = None
    for row in load_comparisons(args.results):
        unit = "tokens/s" if is_throughput(row.workload) else "ms"
        cells = [
            "" if row.model == previous_model else MODELS.get(row.model, row.model),
            f"{LABELS[row.workload]} ({unit})",
            row.device.removeprefix("NVIDIA ").split()[0],
            _three_digits(row.ours),
            _three_digits(row.beside),
            _ratio_cell(speedup(row.workload, row.ours, row.beside)),
            _three_digits(row.best),
            _ratio_cell(row.ratio),
        ]
        previous_model = row.model
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
