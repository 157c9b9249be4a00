"""Evaluations that training with `auto` and `state` needs for the reward that tuned RLOO finds.

The rival and the scores are those of `benchmarks.studies`. Both sides get their best setting for
each budget, and neither pays twice for a row.
"""

from itertools import product
from typing import Any

import numpy as np

from benchmarks.error.driver import validated
from benchmarks.error.sizes import REAL, Size
from benchmarks.landscapes import Floats
from benchmarks.real import policy_problem
from benchmarks.studies import measuring, tasks
from gradmill_engine import Answer, Question, estimate_from_function
from gradmill_engine.backend.devices import CPU

SAMPLES = 8
"""The fewest with which `auto` fits a surrogate."""
RATES = tuple(product((0.2, 0.4, 0.8), (0.5, 0.9)))
"""Adam's learning rate and its first beta."""
# A run that keeps drawing known rows is stopped after this many draws for each evaluation.
_DRAWS_PER_EVALUATION = 3


def measure(size: Size) -> list[dict[str, Any]]:
    records = []
    for name in REAL:
        instances, budgets = range(size.runs), tasks.budgets(name)
        rival = measuring.rival_scores(name, "rloo", instances, budgets)
        curves = best_so_far(name, instances, 2 * budgets[-1])
        by_setting = [measuring.savings(scores, rival, budgets) for scores in curves]
        savings = np.fmax.reduce(by_setting).tolist()
        records.append({"problem": name, "budgets": budgets, "savings": savings})
    return records


def best_so_far(name: str, instances: range, evaluations: int) -> Floats:
    """[settings, runs, evaluations]: the best reward after each. All runs are one batch."""
    runs = [tasks.load(name, instance) for _ in RATES for instance in instances]
    known: list[dict[bytes, float]] = [{} for _ in runs]

    def answer(question: Question) -> Answer:
        assert question.samples is not None
        rows = list(zip(going[question.problems], question.samples, strict=True))
        for run, row in rows:
            if row.tobytes() not in known[run]:
                known[run][row.tobytes()] = float(runs[run].reward(row))
        return Answer(np.array([known[run][row.tobytes()] for run, row in rows]))

    problem, state = policy_problem(name), "new"
    rate, beta = np.repeat(RATES, len(instances), 0).T[..., None]
    logits, first, second = np.zeros((3, len(runs), len(problem.logits)))
    for step in range(1, _DRAWS_PER_EVALUATION * evaluations // SAMPLES + 1):
        if not len(going := np.flatnonzero([len(rows) < evaluations for rows in known])):
            break
        fields = {"samples": SAMPLES, "seed": 0, "state": state, "diagnostics": "summary"}
        request = validated(
            problem, logits[going], batched=True, problem_ids=list(map(str, going)), **fields
        )
        reply, gradient = estimate_from_function(request, CPU, answer), np.zeros_like(logits)
        gradient[going], state = reply["gradient"], reply["state"]
        first = beta * first + (1 - beta) * gradient
        second = 0.999 * second + 0.001 * gradient**2
        logits += rate * first / (1 - beta**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
    rewards = [list(rows.values())[:evaluations] for rows in known]
    padded = [np.pad(each, (0, evaluations - len(each)), "edge") for each in rewards]
    return np.maximum.accumulate(padded, 1).reshape(len(RATES), len(instances), -1)
