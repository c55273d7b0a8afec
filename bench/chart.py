"""Draw the README's chart from saved results. It needs matplotlib.

python -m bench.chart
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from bench.against_vllm import speedup

ROOT = Path(__file__).parents[1]
MODELS = {
    "opt-125m": "OPT-125m",
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-8b": "Qwen3-8B",
    "granite-1b-a400m": "Granite 1B-A400M",
    "deepseek-v2-lite": "DeepSeek-V2-Lite",
}
COLORS = ("#9ecae1", "#3182bd", "#08306b", "#fdae6b", "#d94801")
WORKLOADS = {
    "step_b1_ms": "decode,\nbatch 1",
    "step_b32_ms": "decode,\nbatch 32",
    "first_token_128_ms": "first token,\n128 in",
    "offline_tokens_per_s": "offline\nthroughput",
}


def main() -> None:
    lines = (ROOT / "bench/results/against_vllm.jsonl").read_text().splitlines()
    results = {(x["engine"], x["model"]): x for x in map(json.loads, lines)}
    figure, axes = plt.subplots(figsize=(8.5, 3.4), layout="constrained")
    for index, ((model, label), color) in enumerate(zip(MODELS.items(), COLORS, strict=True)):
        ours = results["stepgraph", model]
        theirs = results["vllm", model]
        ratios = [speedup(name, ours[name], theirs[name]) for name in WORKLOADS]
        positions = [position + 0.18 * (index - 2) for position in range(len(WORKLOADS))]
        bars = axes.bar(positions, ratios, 0.17, label=label, color=color)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1, zorder=0)
    axes.set_xticks(range(len(WORKLOADS)), list(WORKLOADS.values()))
    axes.set(ylabel="times as fast as vLLM", title=ours["device"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


if __name__ == "__main__":
    main()
