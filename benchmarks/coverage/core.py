"""What the intervals cost on the core problems: their width, and replies without any.

Run as a script it prints its cells as JSON. It imports only what release 0.1.0 has too.
"""

import json
import sys

import numpy as np
import torch

from benchmarks.error.driver import gathered, repeats, squared_error
from benchmarks.problems import CORE, make

SAMPLES = 256
Cells = dict[str, dict[str, float]]


def measure_cells(estimator: str, count: int) -> Cells:
    cells = {}
    for name, regime in ((n, r) for n in CORE for r in ("flat", "mid", "peaked")):
        problem = make(name, regime)
        replies = list(repeats(problem, count, 5, 8, estimator=estimator, samples=SAMPLES))
        ok = gathered(replies, "status") != "unresolved"
        errors = gathered(replies, "gradient") - problem.gradient()
        intervals = gathered(replies, "interval")[ok]
        ideal = 1.96 * np.sqrt(np.square(errors).mean(0))
        cells[f"{name} {regime}"] = {
            "coverage": float((np.abs(errors[ok]) <= intervals).mean()),
            "interval": float(np.median(intervals)),
            "width": float(np.median(intervals / ideal)),
            "unresolved": float(1 - ok.mean()),
            "error": squared_error(problem, replies),
        }
    return cells


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(measure_cells("auto", int(sys.argv[1]))))
