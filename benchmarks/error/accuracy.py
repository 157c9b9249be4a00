"""The error of `auto` on single requests, its error bars, and its time."""

import time
from typing import Any

import numpy as np

from benchmarks.error.driver import estimate, gathered, repeats, squared_error
from benchmarks.error.rivals import error_times_draws, errors_of_all
from benchmarks.error.sizes import Size, core_problems
from benchmarks.landscapes import Floats, Integers, Tables
from benchmarks.problems import Problem, make

NOISE_LEVELS = (0.3, 1.0)
USUAL_BUDGET = 256

_NORMAL_QUANTILE = 1.96
# A reward that is rarely paid has an error that hangs on a few rows, so it needs more trials.
_RARELY = 0.05
_RARE_REWARD_TRIALS = 8
_ADDITIVE_SHAPES = ((10,), (200,), (5, 10), (20, 8), (50, 20))


def measure_cells(size: Size) -> list[dict[str, Any]]:
    return [
        place | {"budget": budget} | _judge(problem, trials, samples=budget)
        for problem, place in core_problems(size)
        for budget, trials in size.trials.items()
    ]


def measure_noise(size: Size) -> list[dict[str, Any]]:
    """Noise is in units of the reward's own standard deviation under the policy."""
    records = []
    for problem, place in core_problems(size):
        for level in NOISE_LEVELS:
            reward = _Noisy(problem, level)
            fields = {"samples": USUAL_BUDGET, "deterministic": False, "reward": reward}
            plain = error_times_draws(problem, "rloo", size, reward=reward) / USUAL_BUDGET
            figures = _judge(problem, size.trials[USUAL_BUDGET], **fields)
            records.append(place | {"noise": level, "plain": plain} | figures)
    return records


def measure_others(size: Size) -> list[dict[str, Any]]:
    """Problems outside the core, and the chain with its variables in a random order."""
    records = []
    for name, regime, budget in (
        ("chain20x8 shuffled", "flat", 256),
        ("chain20x8 shuffled", "mid", 256),
        ("chain20x8 shuffled", "flat", max(size.trials)),
        ("quad50", "flat", 256),
        ("maxcut50", "flat", 256),
        ("toy499x200", "flat", 256),
        ("toy499x200", "flat", 16),
        ("arsm30", "flat", 16),
        ("cat1000", "flat", 256),
        ("cat1000", "peaked", 256),
    ):
        problem = make(name.split()[0], regime, size.instances[0])
        problem = _shuffled(problem) if name.endswith("shuffled") else problem
        (rivals,) = errors_of_all(problem, size, [budget])
        figures = _judge(problem, size.trials[budget], samples=budget)
        records.append({"problem": name, "regime": regime} | rivals | figures)
    return records


def measure_additive(size: Size) -> list[dict[str, Any]]:
    """The error over the gradient's length, at a budget of four times the number of logits."""
    rng, records = np.random.default_rng(0), []
    for shape in _ADDITIVE_SHAPES:
        tables = rng.normal(size=(*shape, 2)[:2])
        landscape = Tables([(variable,) for variable in range(len(tables))], list(tables))
        problem = Problem("additive", 0.3 * rng.normal(size=shape), landscape)
        replies = list(
            repeats(problem, min(size.trials.values()), 4, samples=4 * np.prod(shape).item())
        )
        errors = (gathered(replies, "gradient") - problem.gradient()).reshape(
            -1, problem.logits.size
        )
        worst = np.linalg.norm(errors, axis=1).max() / np.linalg.norm(problem.gradient())
        statuses = sorted(set(gathered(replies, "status").tolist()))
        records.append({"shape": shape, "error": float(worst), "statuses": statuses})
    return records


def measure_time(size: Size) -> list[dict[str, Any]]:
    """Processor seconds for validation, ask, reward and tell, the two estimators taking turns."""

    def seconds(problem: Problem, name: str, count: int) -> float:
        start = time.process_time()
        for seed in range(count):
            estimate(problem, estimator=name, samples=USUAL_BUDGET, seed=seed)
        return (time.process_time() - start) / count

    records = []
    for problem, place in core_problems(size):
        turns = np.array(
            [[seconds(problem, "auto", 1), seconds(problem, "rloo", 20)] for _ in range(5)]
        )
        ratio = np.median(turns[:, 0] / turns[:, 1])
        records.append(place | {"seconds": np.median(turns[:, 0]), "ratio": ratio})
    return records


def _judge(problem: Problem, trials: int, **fields: Any) -> dict[str, Any]:
    if (
        problem.name == "sparse12x4"
        and problem.value() < _RARELY
        and fields["samples"] <= USUAL_BUDGET
    ):
        trials *= _RARE_REWARD_TRIALS
    together = max(1, 8 * USUAL_BUDGET // fields["samples"])
    replies = list(repeats(problem, trials, 5, together, **fields))
    resolved = gathered(replies, "status") != "unresolved"
    errors = gathered(replies, "gradient") - problem.gradient()
    intervals = gathered(replies, "interval")[resolved]
    ideal = _NORMAL_QUANTILE * np.sqrt(np.square(errors).mean(0))
    return {
        "error": squared_error(problem, replies),
        "method": replies[0]["diagnostics"]["details"]["method"],
        "unresolved": 1 - resolved.mean(),
        "coverage": (np.abs(errors[resolved]) <= intervals).mean(),
        "width": np.median(intervals / ideal),
    }


class _Noisy:
    def __init__(self, problem: Problem, level: float) -> None:
        self._problem, self._rng = problem, np.random.default_rng(6)
        draws = np.stack([self._rng.choice(len(p), 2**15, p=p) for p in problem.probabilities()], 1)
        self._deviation = level * problem.reward(draws).std()

    def __call__(self, rows: Integers) -> Floats:
        return self._problem.reward(rows) + self._rng.normal(0, self._deviation, len(rows))


def _shuffled(problem: Problem) -> Problem:
    tables = problem.landscape
    assert isinstance(tables, Tables)
    order = np.random.default_rng(0).permutation(len(problem.logits)).tolist()
    scopes = [tuple(order[variable] for variable in scope) for scope in tables.scopes]
    return Problem(problem.name, problem.logits, Tables(scopes, tables.tables))
