"""Scores and savings. Run i of every method meets instance `first + i` of a problem.

A method's score at N is the mean true reward of the row that it recommends after N evaluations.
A saving is N over the evaluations that a study needs for the rival's score at N.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from benchmarks.landscapes import Floats
from benchmarks.studies import ours, rivals, tasks

Method = Callable[[tasks.Task, Generator], Iterator[float]]
"""One run of ours: its score after each evaluation."""

RIVALS = {
    "rloo": rivals.rloo,
    "shared": rivals.rloo_sharing_minibatches,
    "tpe": rivals.tpe,
    "annealing": rivals.annealing,
}
# A noisy study's score may fall again, so it must stay at a rival's for this many evaluations.
_STAY = 15
_ROUNDING = 1e-12


def _rng(name: str, method: str, instance: int) -> Generator:
    return np.random.default_rng([instance, *name.encode(), *method.encode()])


def rival_scores(name: str, rival: str, instances: range, budgets: tuple[int, ...]) -> Floats:
    """[runs, settings, budgets]."""
    method = RIVALS[rival]
    return np.array([method(tasks.load(name, i), budgets, _rng(name, rival, i)) for i in instances])


def study_scores(
    name: str, instances: range, rivals: list[Floats], method: Method = ours.search
) -> Floats:
    """[runs, evaluations], until all `rivals` are passed or twice the last budget is spent."""
    runs = [method(tasks.load(name, i), _rng(name, "study", i)) for i in instances]
    targets = [(len(scores), scores.mean(0).max() - _ROUNDING) for scores in rivals]
    scores: list[list[float]] = []
    passed = 0
    while passed < _STAY and len(scores) < 2 * tasks.budgets(name)[-1]:
        scores.append([next(run) for run in runs])
        ahead = all(np.mean(scores[-1][:count]) >= target for count, target in targets)
        passed = passed + 1 if ahead else 0
    return np.transpose(scores)


def savings(study: Floats, rival: Floats, budgets: tuple[int, ...]) -> Floats:
    """For each budget, against the rival's best setting there. NaN if the study never got there,
    which is a saving under a half at the last budget."""
    curve = study[: len(rival)].mean(0)
    held = np.lib.stride_tricks.sliding_window_view(curve, _STAY).min(1)
    reached = held >= rival.mean(0).max(0)[:, None] - _ROUNDING
    return np.where(reached.any(1), np.array(budgets) / (reached.argmax(1) + 1), np.nan)


def geometric_mean(values: Floats | list[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))
