"""Draw the accuracy curves of some runs.

python tools/plot_runs.py docs/curve.png "seed 0=RUN_FOLDER" "seed 1=RUN_FOLDER"
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

PANELS = {
    "accuracy": "Training samples that are correct",
    "response/length_mean": "Response length, tokens",
}


def plot(target: str, runs: dict[str, Path]) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    accuracy, length = panels = figure.subplots(1, 2)
    for index, (label, folder) in enumerate(runs.items()):
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        series = {
            key: [(line["step"], line[key]) for line in lines if key in line] for key in (*PANELS, "eval/accuracy")
        }
        for panel, key in zip(panels, PANELS, strict=True):
            panel.plot(*zip(*series[key], strict=True), color=f"C{index}", label=label)
        accuracy.plot(*zip(*series["eval/accuracy"], strict=True), "D", color=f"C{index}", markeredgecolor="black")
    for panel, title in zip(panels, PANELS.values(), strict=True):
        panel.set(title=title, xlabel="step")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.grid(alpha=0.3)
    accuracy.plot([], [], "D", color="white", markeredgecolor="black", label="held out, greedy")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*accuracy.get_legend_handles_labels(), loc="outside right upper")
    length.set_ylim(bottom=0)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    plot(sys.argv[1], {label: Path(folder) for label, _, folder in (run.partition("=") for run in sys.argv[2:])})
