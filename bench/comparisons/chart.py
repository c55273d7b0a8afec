"""Draw the README's chart from saved results. It needs matplotlib.

python -m bench.comparisons.chart
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from bench.comparisons.ratios import LABELS, MODELS, RESULTS, Comparison, load_comparisons

CHART = Path(__file__).parents[2] / "docs/speed.png"
_FASTER = "#3182bd"
_SLOWER = "#d7301f"


def _draw_model(axes: Axes, rows: list[Comparison], workloads: list[str]) -> None:
    """Bars start at 1 on a log scale, so that half the speed is as long as twice the speed."""
    axes.set_xscale("log")
    for row in rows:
        position = workloads.index(row.workload)
        color = _FASTER if row.ratio >= 1 else _SLOWER
        axes.barh(position, row.ratio - 1, left=1, height=0.7, color=color)
        label_start = 1.08 * max(row.ratio, 1)
        axes.text(label_start, position, f"{row.ratio:.2f}", color=color, va="center", fontsize=9)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xticks([])
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--output", type=Path, default=CHART)
    args = parser.parse_args()
    comparisons = load_comparisons(args.results)
    models = list(dict.fromkeys(row.model for row in comparisons))
    workloads = [name for name in LABELS if any(row.workload == name for row in comparisons)]
    ratios = [row.ratio for row in comparisons]

    size = (2.6 + 1.4 * len(models), 1.1 + 0.28 * len(workloads))
    figure = plt.figure(figsize=size, layout="constrained")
    (columns,) = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)
    for axes, model in zip(columns, models, strict=True):
        _draw_model(axes, [row for row in comparisons if row.model == model], workloads)
        axes.set_title(MODELS.get(model, model).replace(", ", ",\n"), fontsize=9, loc="left")
    columns[0].set_xlim(0.9 * min(1, *ratios), 3 * max(1, *ratios))
    columns[0].set_yticks(range(len(workloads)), [LABELS[name] for name in workloads], fontsize=9)
    columns[0].invert_yaxis()
    title = "Times as fast as vLLM's best run on any host. Log scale; red is slower."
    figure.suptitle(title, fontsize=10)
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
