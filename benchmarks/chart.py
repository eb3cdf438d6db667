"""Draws a panel for each result file of `rayspec bench --output`.

Usage: python benchmarks/chart.py CHART.png DECODING.json PROMPTS.json THROUGHPUT.json
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "One request, decoding": lambda row: 1 / row["seconds_per_token"],
    "Reading a 512-token prompt": lambda row: sum(prompt for prompt, _ in row["lengths"]) / row["seconds"],
    "16 requests at once": lambda row: row["throughput"],
}

if __name__ == "__main__":
    chart, *paths = sys.argv[1:]
    figure = Figure(figsize=(11, 2.4), layout="constrained")
    for axes, (title, rate), path in zip(figure.subplots(1, 3), PANELS.items(), paths, strict=True):
        rows = sorted(json.loads(Path(path).read_text())["results"], key=rate)
        names = [row["variant"] for row in rows]
        colours = ["tab:blue" if name.startswith("rayspec") else "tab:gray" for name in names]
        axes.bar_label(axes.barh(names, [*map(rate, rows)], color=colours), fmt="%.1f", padding=2)
        axes.set(title=title, xlabel="tokens a second", xmargin=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart, dpi=100)
