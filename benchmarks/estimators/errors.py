"""Each estimator's mean squared error over RLOO's, at equal `samples`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.estimators.running import estimate, train
from benchmarks.problems import make
from benchmarks.speed.timing import heading
from gradmill_protocol.catalog.estimators import CATALOG

SAMPLES, REPEATS, TRAINING_STEPS = 256, 100, 150
_PROBLEMS = {
    "cos40": "40 bits, a sum of cosines",
    "chain20x8": "20 variables of 8, a chain of tables",
}
_REGIMES = {
    "flat": ("flat logits", "o", "#0072B2"),
    "mid": ("modes hold 85%", "s", "#E69F00"),
    "peaked": ("modes hold 98%", "^", "#009E73"),
}
_GROUPS = ("Values only", "With reward gradients", "Biased")

Ratios = dict[str, dict[str, float]]


def measure(problem_name: str) -> Ratios:
    """By estimator and regime. Control variates are trained first; `auto` has no history."""
    ratios: Ratios = {}
    for regime in _REGIMES:
        problem, errors = make(problem_name, regime), {}
        for name, entry in CATALOG.items():
            if problem.distribution not in entry.distributions or name in ("exact", "vimco"):
                continue
            state = {}
            if entry.learns and name != "auto":
                state["state"] = train(problem, name, TRAINING_STEPS, 64)
            reply = estimate(problem, name, REPEATS, samples=SAMPLES, seed=1, **state)
            errors[name] = np.square(reply["gradient"] - problem.gradient()).sum()
        for name, error in errors.items():
            ratios.setdefault(name, {})[regime] = float(error / errors["rloo"])
    return ratios


def draw(results: dict[str, Ratios], path: Path) -> None:
    measured = [name for name in CATALOG if any(name in ratios for ratios in results.values())]
    rows: list[str] = []
    for group in _GROUPS:
        rows += [group, *(name for name in measured if _group_of(name) == group)]
    figure = Figure(figsize=(9, 8), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    for axes, (problem, ratios) in zip(panels, results.items(), strict=True):
        places = np.array([rows.index(name) for name in ratios])
        for shift, (regime, (label, marker, colour)) in enumerate(_REGIMES.items(), -1):
            values = [each[regime] for each in ratios.values()]
            axes.scatter(
                values, places + shift / 4, 20, colour, marker=marker, label=label, zorder=3
            )
        axes.axvline(1, color="0.3", linewidth=1)
        axes.set(xscale="log", title=_PROBLEMS[problem])
        axes.grid(color="0.92")
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), rows)
    panels[0].set_ylim(len(rows), -1)
    for label in panels[0].get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in _GROUPS else "normal")
    figure.supxlabel(f"Mean squared error over rloo's, at {SAMPLES} samples (left is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=100)


def main(plot: Path | None = None) -> None:
    results = {problem: measure(problem) for problem in _PROBLEMS}
    for problem, ratios in results.items():
        heading(f"Mean squared error over rloo's on {problem}: {', '.join(_REGIMES)}")
        for name, by_regime in ratios.items():
            print(f"  {name:<20}" + "".join(f"{ratio:>11.3g}" for ratio in by_regime.values()))
    if plot is not None:
        draw(results, plot)


def _group_of(name: str) -> str:
    entry = CATALOG[name]
    return _GROUPS[2 if not entry.unbiased else "bernoulli" in entry.needs_gradients]
