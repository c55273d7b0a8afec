"""Print stepgraph's latest saved figures beside vLLM's best, as a Markdown table.

python -m bench.ratios
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results") / "against_vllm.jsonl"
DEVICE = "NVIDIA H100 80GB HBM3"
MODELS = {
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-8b": "Qwen3-8B",
    "opt-125m": "OPT-125m",
    "granite-1b-a400m": "Granite 1B-A400M",
    "deepseek-v2-lite": "DeepSeek-V2-Lite",
    "qwen3-30b-a3b-16l": "Qwen3-30B-A3B, 16 layers",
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
_SAME_WORK_OPTIONS = {"disable_cascade_attn", "max_model_len"}
"""A run of vLLM with these may be its best. Others, such as quantization, change the work."""

Run = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    model: str
    workload: str
    ours: float
    theirs: float
    num_vllm_runs: int

    @property
    def ratio(self) -> float:
        return speedup(self.workload, self.ours, self.theirs)


def is_throughput(workload: str) -> bool:
    return workload.endswith("_per_s")


def speedup(workload: str, ours: float, theirs: float) -> float:
    return ours / theirs if is_throughput(workload) else theirs / ours


def load_comparisons(path: Path, device: str) -> list[Comparison]:
    """One for each row that both engines have run on this kind of GPU."""
    runs = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    runs = [run for run in runs if run["device"].startswith(device)]
    our_runs = [run for run in runs if run["engine"] == "stepgraph" and not run["options"]]
    their_runs = [
        run for run in runs if run["engine"] == "vllm" and set(run["options"]) <= _SAME_WORK_OPTIONS
    ]

    comparisons = []
    for model in dict.fromkeys([*MODELS, *(run["model"] for run in runs)]):
        for workload in LABELS:
            ours = _figures(our_runs, model, workload)
            theirs = _figures(their_runs, model, workload)
            if ours and theirs:
                best = max(theirs) if is_throughput(workload) else min(theirs)
                comparisons.append(Comparison(model, workload, ours[-1], best, len(theirs)))
    if not comparisons:
        raise SystemExit(f"{path} has no row that both engines ran on {device}")
    return comparisons


def _figures(runs: list[Run], model: str, workload: str) -> list[float]:
    return [run[workload] for run in runs if run["model"] == model and workload in run]


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 99.95 else f"{value:#.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--device", default=DEVICE, help="how the GPU's name begins")
    args = parser.parse_args()
    comparisons = load_comparisons(args.results, args.device)
    print("| Model | Workload | stepgraph | vLLM's best | vLLM's runs | Speed-up |")
    print("|---|---|--:|--:|--:|--:|")
    for row in comparisons:
        unit = "tokens/s" if is_throughput(row.workload) else "ms"
        cells = [
            MODELS.get(row.model, row.model),
            f"{LABELS[row.workload]} ({unit})",
            _three_digits(row.ours),
            _three_digits(row.theirs),
            str(row.num_vllm_runs),
            f"{row.ratio:.2f}" if row.ratio >= 1 else f"**{row.ratio:.2f}, slower**",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
