"""The rewards on which `auto` must stay as accurate as it was in release 0.1.0."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.landscapes import Floats, Integers, Landscape, Quadratic, Tables
from benchmarks.problems import CORE, Problem, make
from benchmarks.real import policy_problem

REGIMES = ("flat", "mid", "peaked")
NOISE_LEVELS = (0.3, 1.0)
INTERACTION_SHARES = (0.03, 0.1, 0.3)
GROUPS = ("core", "nearly additive", "noisy", "undeclared", "wine", "digits")
"""`undeclared` is the core problems, when the caller does not say that they are deterministic."""


class Cell(NamedTuple):
    group: str
    name: str
    problem: Problem
    deterministic: bool = True
    noise: float = 0.0
    """Its standard deviation."""

    def observer(self) -> Callable[[Integers], Floats]:
        """The reward as an estimator sees it."""
        rng = np.random.default_rng(6)
        return lambda rows: self.problem.reward(rows) + rng.normal(0, self.noise, len(rows))


@dataclass(frozen=True)
class Sum:
    first: Landscape
    second: Landscape
    weight: float
    """Of the second."""

    def reward(self, x: Integers) -> Floats:
        return self.first.reward(x) + self.weight * self.second.reward(x)

    def conditional(self, p: Floats) -> Floats:
        return self.first.conditional(p) + self.weight * self.second.conditional(p)


def cells(instance: int, groups: tuple[str, ...] = GROUPS) -> Iterator[Cell]:
    for group, regime in product(groups, REGIMES):
        if group in ("wine", "digits"):
            yield Cell(group, f"{group} {regime}", policy_problem(group, regime, instance))
            continue
        for problem in (make(name, regime, instance) for name in CORE):
            name = f"{problem.name} {regime}"
            if group == "nearly additive":
                for share in INTERACTION_SHARES:
                    yield Cell(group, f"{name} x {share}", nearly_additive(problem, share))
            elif group == "noisy":
                for level in NOISE_LEVELS:
                    noise = level * deviation(problem)
                    yield Cell(group, f"{name}, noise {level}", problem, False, noise)
            else:
                yield Cell(group, name, problem, deterministic=group == "core")


def nearly_additive(problem: Problem, share: float) -> Problem:
    """A random effect for each category, plus `share` times the problem's reward."""
    effects = np.random.default_rng(0).normal(size=problem.probabilities().shape)
    additive = Tables([(variable,) for variable in range(len(effects))], list(effects))
    return Problem(problem.name, problem.logits, Sum(additive, problem.landscape, share))


def wide_problem() -> Problem:
    """1,000 bits with a random effect each, of which the first 40 also interact a little."""
    rng = np.random.default_rng(0)
    upper = np.pad(np.triu(rng.normal(scale=0.1, size=(40, 40)), 1), (0, 960))
    return Problem("1,000 bits", np.zeros(1000), Quadratic(rng.normal(size=1000), upper + upper.T))


def deviation(problem: Problem) -> float:
    """The standard deviation of the reward under the policy."""
    rng = np.random.default_rng(6)
    rows = np.stack([rng.choice(len(p), 2**13, p=p) for p in problem.probabilities()], 1)
    return float(problem.reward(rows).std())
