"""Training curves against reward evaluations."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.error.training import BUDGET


def draw_training(records: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, record in zip(figure.subplots(1, len(records)), records, strict=True):
        spent, rewards = record["curves"]["rloo"]
        axes.axhline(rewards[-1], color="0.8", linewidth=1)
        axes.plot(*record["curves"]["auto"], color="C0", label="auto with state")
        axes.plot(spent, rewards, "--", color="C1", label="RLOO, repeats merged")
        axes.plot(BUDGET * np.arange(1, len(spent) + 1), rewards, color="C1", label="RLOO")
        axes.set(title=record["problem"], xlabel="reward evaluations")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("mean expected reward")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)
