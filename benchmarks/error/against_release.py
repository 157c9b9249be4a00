"""The squared error of `auto`, over that of release 0.1.0, on the cells of `cells.py`.

Run as a script it measures whichever engine it imports, and prints the figures as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

import benchmarks.error

if __name__ == "__main__":
    # The release has its own engine and driver, but not these cells.
    benchmarks.__path__.append(str(Path(__file__).parents[1]))
    benchmarks.error.__path__.append(str(Path(__file__).parent))

from benchmarks.error.cells import GROUPS, Cell, cells
from benchmarks.error.driver import gathered, repeats
from benchmarks.release import output_on_release

# Estimates in one request. The release fell to a weaker surrogate in a larger batch.
_ROWS_TOGETHER = 8192
# A reward that is rarely paid has an error that hangs on a few rows, so it needs more trials.
_RARELY_PAID = "sparse12x4 flat"
_RARE_REWARD_TRIALS = 4
# Groups of few cells get more estimates of each.
_USUAL_TRIALS = ((16, 256), (64, 96), (256, 32))
_TRIALS = dict.fromkeys(("core", "wine", "digits"), ((16, 256), (64, 96), (256, 96)))

Settings = dict[str, Any]
"""`instance`, `groups`, and `trials`: pairs of a budget and the estimates of each cell at it."""


def measure() -> list[dict[str, Any]]:
    records = []
    for group in GROUPS:
        settings = {"instance": 0, "groups": [group], "trials": _TRIALS.get(group, _USUAL_TRIALS)}
        then = json.loads(output_on_release(Path(__file__), json.dumps(settings)))
        records += compare(settings, measure_spreads(settings), then)
    return records


def compare(
    settings: Settings, now: list[dict[str, Any]], then: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    places = [(cell, budget) for cell in _cells(settings) for budget, _ in settings["trials"]]
    return [
        {"group": cell.group, "cell": cell.name, "budget": budget}
        | {"now": _squared_error(cell, ours), "then": _squared_error(cell, theirs)}
        for (cell, budget), ours, theirs in zip(places, now, then, strict=True)
    ]


def measure_spreads(settings: Settings) -> list[dict[str, Any]]:
    return [
        _spread(cell, budget, trials)
        for cell in _cells(settings)
        for budget, trials in settings["trials"]
    ]


def _cells(settings: Settings) -> list[Cell]:
    return list(cells(settings["instance"], tuple(settings["groups"])))


def _spread(cell: Cell, budget: int, trials: int) -> dict[str, Any]:
    trials *= _RARE_REWARD_TRIALS if cell.name.startswith(_RARELY_PAID) and budget <= 256 else 1
    fields = {"samples": budget, "deterministic": cell.deterministic, "reward": cell.observer()}
    together = max(1, _ROWS_TOGETHER // budget)
    replies = list(repeats(cell.problem, trials, 5, together, diagnostics="summary", **fields))
    gradients = gathered(replies, "gradient")
    mean, variance = gradients.mean(0).tolist(), float(gradients.var(0).sum())
    return {"mean": mean, "variance": variance, "trials": trials}


def _squared_error(cell: Cell, spread: dict[str, Any]) -> float:
    """Digits has no exact gradient. Both sides are unbiased, so there it is their variance."""
    if cell.group == "digits":
        return float(spread["variance"] * spread["trials"] / (spread["trials"] - 1))
    return float(spread["variance"] + np.square(spread["mean"] - cell.problem.gradient()).sum())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(measure_spreads(json.loads(sys.argv[1]))))
