"""What to measure, and how much of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from tqdm import tqdm

from benchmarks.problems import CORE, Problem, make

REGIMES = ("flat", "mid", "peaked")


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
    training_instances: tuple[int, ...]
    runs: int
    """Training runs on each instance."""


FULL = Size((0, 1, 2), {16: 160, 256: 32, 4096: 4}, 2**18, 2**19, (0, 1, 2, 3, 4), 20)
QUICK = Size((0,), {16: 16, 256: 4}, 2**11, 2**13, (0,), 2)


def core_problems(size: Size) -> Iterator[tuple[Problem, dict[str, Any]]]:
    """Each with the fields that place it in a table."""
    for regime, name, instance in tqdm(list(product(REGIMES, CORE, size.instances)), disable=None):
        yield make(name, regime, instance), {"problem": name, "regime": regime}
