"""What to measure, and how much of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from tqdm import tqdm

from benchmarks.error.cells import REGIMES
from benchmarks.problems import CORE, Problem, make
from benchmarks.real import policy_problem

REAL = ("wine", "digits")


@dataclass(frozen=True)
class Size:
    """`auto` was tuned on the instances from 100 up, so these are all new to it."""

    instances: tuple[int, ...]
    trials: dict[int, int]
    """For each budget, the estimates of each instance."""
    rival_rows: int
    """Evaluations from which an estimator that averages replicates has its variance measured."""
    most_draws: int
    """Past this many draws, the growth in distinct samples is extrapolated."""
    runs: int
    """Training runs, each on an instance of its own."""


STANDARD = Size((0,), {16: 160, 256: 32, 1024: 6}, 2**15, 2**15, 12)
FULL = Size((0, 1, 2), {16: 160, 256: 32, 1024: 12, 4096: 4}, 2**18, 2**19, 48)


def problems_of(
    size: Size, names: tuple[str, ...] = CORE
) -> Iterator[tuple[Problem, dict[str, Any]]]:
    """Each with the fields that place it in a table."""
    for regime, name, instance in tqdm(list(product(REGIMES, names, size.instances)), disable=None):
        build = policy_problem if name in REAL else make
        yield build(name, regime, instance), {"problem": name, "regime": regime}
