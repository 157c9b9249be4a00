"""The squared error of `auto` on single requests, and at the end of a run with `state`."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.error.cells import NOISE_LEVELS, Cell, deviation
from benchmarks.error.driver import estimate, gathered, repeats, squared_error
from benchmarks.error.rivals import error_times_draws, errors_of_all
from benchmarks.error.sizes import FULL, REAL, Size, problems_of
from benchmarks.landscapes import Tables
from benchmarks.problems import CORE, Problem, make

USUAL_BUDGET = 256
SMALL_BUDGET = 16

# A reward that is rarely paid has an error that hangs on a few rows, so it needs more trials.
_RARELY = 0.05
_RARE_REWARD_TRIALS = 8
_ADDITIVE_SHAPES = ((10,), (200,), (5, 10), (20, 8), (50, 20))
# Digits takes ten times as long as the others to evaluate, so its rivals get fewer rows.
_SLOW_REWARD_SHARE = 4
_STATE_RUNS = 8
_STATE_STEPS = 24
_STATE_STEPS_MEASURED = 8


def measure_cells(size: Size) -> list[dict[str, Any]]:
    records = []
    for problem, place in problems_of(size, (*CORE, *REAL)):
        share = _SLOW_REWARD_SHARE if problem.name == "digits" else 1
        rivals = errors_of_all(
            problem, replace(size, rival_rows=size.rival_rows // share), list(size.trials)
        )
        for figures, (budget, trials) in zip(rivals, size.trials.items(), strict=True):
            records.append(place | figures | {"error": _error(problem, trials, samples=budget)})
    return records


def measure_noise(size: Size) -> list[dict[str, Any]]:
    """Noise is in units of the reward's own standard deviation under the policy."""
    records = []
    for problem, place in problems_of(size):
        for level in NOISE_LEVELS:
            reward = Cell(
                "noisy", problem.name, problem, False, level * deviation(problem)
            ).observer()
            fields = {"samples": USUAL_BUDGET, "deterministic": False, "reward": reward}
            plain = error_times_draws(problem, "rloo", size, reward=reward) / USUAL_BUDGET
            error = _error(problem, size.trials[USUAL_BUDGET] // 2, **fields)
            records.append(place | {"noise": level, "plain": plain, "error": error})
    return records


def measure_state(size: Size) -> list[dict[str, Any]]:
    """Late in a run whose logits stay where they are, against a request without `state`."""
    records = []
    for problem, place in problems_of(size, (*CORE, "wine")):
        logits, replies = np.stack([problem.logits] * _STATE_RUNS), [{"state": "new"}]
        fields = {"batched": True, "problem_ids": list(map(str, range(_STATE_RUNS))), "seed": 1}
        for _ in range(_STATE_STEPS):
            state = replies[-1]["state"]
            replies.append(estimate(problem, logits, samples=SMALL_BUDGET, state=state, **fields))
        late = replies[-_STATE_STEPS_MEASURED:]
        alone = _error(problem, size.trials[SMALL_BUDGET], samples=SMALL_BUDGET)
        spent = gathered(late, "evaluations").mean()
        records.append(place | {"gain": alone / squared_error(problem, late), "spent": spent})
    return records


def measure_others(size: Size) -> list[dict[str, Any]]:
    """Problems outside the core, and the chain with its variables in a random order."""
    records = []
    for name, regime, budget in (
        ("chain20x8 shuffled", "flat", 256),
        ("chain20x8 shuffled", "mid", 256),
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
        # `ars` on one variable repeats itself for so long that a short run would misjudge it.
        (rivals,) = errors_of_all(problem, replace(size, most_draws=FULL.most_draws), [budget])
        figures = {"error": _error(problem, size.trials[budget], samples=budget)}
        records.append({"problem": name, "regime": regime} | rivals | figures)
    return records


def measure_additive(size: Size) -> list[dict[str, Any]]:
    """The error over the gradient's length, at a budget of four times the number of logits."""
    rng, records = np.random.default_rng(0), []
    for shape in _ADDITIVE_SHAPES:
        tables = rng.normal(size=(*shape, 2)[:2])
        landscape = Tables([(variable,) for variable in range(len(tables))], list(tables))
        problem = Problem("additive", 0.3 * rng.normal(size=shape), landscape)
        replies = list(repeats(problem, 2, 4, samples=4 * np.prod(shape).item()))
        errors = (gathered(replies, "gradient") - problem.gradient()).reshape(
            -1, problem.logits.size
        )
        worst = np.linalg.norm(errors, axis=1).max() / np.linalg.norm(problem.gradient())
        statuses = sorted(set(gathered(replies, "status").tolist()))
        records.append({"shape": shape, "error": float(worst), "statuses": statuses})
    return records


def _error(problem: Problem, trials: int, **fields: Any) -> float:
    if problem.name == "sparse12x4" and problem.value() < _RARELY:
        trials *= _RARE_REWARD_TRIALS if fields["samples"] <= USUAL_BUDGET else 1
    return squared_error(problem, list(repeats(problem, trials, 5, trials, **fields)))


def _shuffled(problem: Problem) -> Problem:
    tables = problem.landscape
    assert isinstance(tables, Tables)
    order = np.random.default_rng(0).permutation(len(problem.logits)).tolist()
    scopes = [tuple(order[variable] for variable in scope) for scope in tables.scopes]
    return Problem(problem.name, problem.logits, Tables(scopes, tables.tables))
