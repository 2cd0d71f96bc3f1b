"""Drawing docs/speed.svg, from the figures that `web` and `vocabularies` left beside the corpus.

python -m benchmarks.chart CORPUS FILE
"""

import json
import sys
from pathlib import Path

PANELS = {
    "preprocessing": "Preprocessing web text with GPT-2",
    "training": "Training a vocabulary of 131,072 ids",
}


def note_speeds(corpus: Path, panel: str, megabytes_per_second: dict[str, float]) -> None:
    (corpus / f"{panel}-speeds.json").write_text(json.dumps(megabytes_per_second))


def draw(corpus: Path, path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "megatok"}
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(9, 1.9), layout="constrained")
    for axes, (panel, title) in zip(panels, PANELS.items(), strict=True):
        speeds = json.loads((corpus / f"{panel}-speeds.json").read_text())
        colours = ["#2a6fdb" if tool == "megatok" else "#aab2bd" for tool in speeds]
        bars = axes.barh(list(speeds), list(speeds.values()), color=colours)
        labels = [f"{speed:.{0 if speed >= 20 else 1}f}" for speed in speeds.values()]
        axes.bar_label(bars, labels, padding=3)
        axes.invert_yaxis()
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("MB per CPU second")
        axes.margins(x=0.12)  # room for the labels
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
