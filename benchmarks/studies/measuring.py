"""Scores and savings. Every method meets the same instances of a problem.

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
# A study's score may fall again, so it must stay at a rival's for this many evaluations.
_STAY = 15
_ROUNDING = 1e-12
# Runs on each instance of a noisy problem. The best of a rival's 24 settings is chosen on the runs
# that score it, and with one run each its luck was worth up to a fifth of its evaluations.
_NOISY_RIVAL_RUNS, _NOISY_STUDY_RUNS = 5, 3


def _runs(
    name: str, method: str, instances: range, noisy_runs: int
) -> Iterator[tuple[tasks.Task, Generator]]:
    for instance in instances:
        task = tasks.load(name, instance)
        rng = np.random.default_rng([instance, *name.encode(), *method.encode()])
        for own in [rng] if task.deterministic else rng.spawn(noisy_runs):
            yield task, own


def rival_scores(name: str, rival: str, instances: range, budgets: tuple[int, ...]) -> Floats:
    """[runs, settings, budgets]."""
    runs = _runs(name, rival, instances, _NOISY_RIVAL_RUNS)
    return np.array([RIVALS[rival](task, budgets, rng) for task, rng in runs])


def study_scores(
    name: str, instances: range, rivals: list[Floats], method: Method = ours.search
) -> Floats:
    """[runs, evaluations], until all `rivals` are passed or twice the last budget is spent."""
    runs = [method(*run) for run in _runs(name, "study", instances, _NOISY_STUDY_RUNS)]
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
