"""Where the engine's time goes, after the baseline has run and in a call right after another."""

import time
from collections import defaultdict
from functools import partial, wraps
from typing import Any

import numpy as np
import torch

from benchmarks.speed.timing import heading
from benchmarks.speed.workloads import SHAPES, autograd_rloo
from gradmill_engine import Run, estimate_from_tables
from gradmill_engine.backend.devices import CPU
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.diagnostics.results import Results
from gradmill_engine.distributions import Categorical
from gradmill_engine.reductions.covariance import Covariance
from gradmill_engine.runs.tables import TableReward
from gradmill_worker.allocator import keep_freed_memory

STAGES = {
    "planning": [(Run, "__init__")],
    "probabilities and draws": [(Categorical, "sample")],
    "table look-up": [(TableReward, "answer")],
    "gradient and jackknife": [(Covariance, "of"), (Covariance, "summarise")],
    "status and reply": [(Observations, "of"), (Results, "add"), (Run, "replies")],
}
_spent: dict[str, float] = defaultdict(float)


def clock(stage: str, owner: type, name: str) -> None:
    function = getattr(owner, name)

    @wraps(function)
    def clocked(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **options)
        _spent[stage] += time.perf_counter() - start
        return result

    setattr(owner, name, clocked)


def main() -> None:
    keep_freed_memory()
    for stage, functions in STAGES.items():
        for owner, name in functions:
            clock(stage, owner, name)
    for name in ("wide", "multi"):
        shape = SHAPES[name]
        ours = partial(estimate_from_tables, [shape.estimate()], CPU)
        rounds = []
        for _ in range(300):
            autograd_rloo(*map(torch.from_numpy, shape.arrays), shape.samples)
            calls = []
            for _ in range(5):
                _spent.clear()
                ours()
                calls.append([_spent[stage] for stage in STAGES])
            rounds.append((calls[0], calls[-1]))
        heading(f"Microseconds of {name}: after the baseline, and in the fifth call in a row")
        for stage, (cold, warm) in zip(STAGES, np.median(rounds, 0).T * 1e6, strict=True):
            print(f"  {stage:<30}{cold:>8.0f}{warm:>8.0f}")
