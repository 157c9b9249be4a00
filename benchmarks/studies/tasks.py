"""The problems of the comparison, and the numbers of evaluations at which it is made."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from benchmarks import problems, real
from benchmarks.landscapes import Floats

SYNTHETIC = ("maxcut50", "nk30", "chain20x8", "cos40")
DETERMINISTIC = (*SYNTHETIC, "wine", "digits")
# The noise is in standard deviations of the reward over random rows.
NOISES = (0.3, 1.0)


@dataclass(frozen=True)
class Synthetic:
    problem: problems.Problem
    sizes: tuple[int, ...]
    noise: float

    @property
    def ordered(self) -> tuple[bool, ...]:
        return (False,) * len(self.sizes)

    @property
    def deterministic(self) -> bool:
        return not self.noise

    def reward(self, rows: ArrayLike) -> Floats:
        return self.problem.reward(rows)

    def observe(self, rows: ArrayLike, rng: Generator) -> Floats:
        rewards = self.reward(rows)
        return rewards + self.noise * rng.normal(size=rewards.shape)


Task = Synthetic | real.Task


@cache
def load(name: str, instance: int) -> Task:
    if name in real.NAMES:
        return real.load(name, instance)
    family, _, noise = name.partition("~")
    problem = problems.make(family, seed=instance)
    variables, categories = problem.probabilities().shape
    task = Synthetic(problem, (categories,) * variables, 0.0)
    return Synthetic(problem, task.sizes, float(noise or 0) * spread(task))


def spread(task: Task) -> float:
    """The standard deviation of the reward over random rows."""
    rows = np.random.default_rng(0).integers(task.sizes, size=(100, len(task.sizes)))
    return float(task.reward(rows).std())


def budgets(name: str) -> tuple[int, ...]:
    return (50, 100, 200) if name in ("wine", "svc") else (100, 200, 400)
