"""Draw the README's chart from what `serving.py --json` wrote. Needs matplotlib.

python benchmarks/chart.py results.json docs/images/speed.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from serving import PEER, WORKLOADS, ratios

COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7")


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    gains = {name: ratios(name, result, PEER) for name, result in results.items()}
    names = [name for name in gains if gains[name].keys() >= set(WORKLOADS)]
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    for index, (workload, colour) in enumerate(zip(WORKLOADS, COLOURS, strict=True)):
        places = [at + (index - 2) * 0.17 for at in range(len(names))]
        heights = [gains[name][workload] for name in names]
        bars = axes.bar(places, heights, 0.16, label=workload, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=7.5, bbox={"fc": "white", "ec": "none", "pad": 0})
    axes.axhline(1, color="#444", linewidth=0.8, zorder=0)
    axes.set_xticks(range(len(names)), names)
    axes.set_ylabel("Tokens a second, as a multiple of vLLM's")
    axes.set_title("Partita against vLLM 0.36.0 on one H100", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=len(WORKLOADS), frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98))
    figure.savefig(sys.argv[2], dpi=130)


if __name__ == "__main__":
    main()
