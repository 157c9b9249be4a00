"""Every pair of an estimator in the catalog and a problem that it serves."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.validation import read_ask
from testbed.wire import on_the_wire
from tests.engine.conformance.checks import (
    LIMIT,
    assert_unbiased,
    standard_errors_apart,
    variance_ratio,
)
from tests.engine.conformance.compounds import COMPOUND_PROBLEMS
from tests.engine.conformance.families import OTHER_PROBLEMS
from tests.engine.conformance.problems import PROBLEMS, TableProblem
from tests.engine.conformance.references import TAU, reference_draws
from tests.support.engine import LIMITS, as_answer, questions_of, reply_from

ALL_PROBLEMS = PROBLEMS + OTHER_PROBLEMS + COMPOUND_PROBLEMS
_BY_NAME = {problem.name: problem for problem in ALL_PROBLEMS}


def problem_named(name):
    return _BY_NAME[name]


def for_pairs(where=lambda entry, problem: True):
    pairs = [
        pytest.param(name, _affordable(name, problem), id=f"{name}-{problem.name}")
        for name, entry in CATALOG.items()
        for problem in _BY_NAME.values()
        if problem.family in entry.distributions
        and where(entry, problem)
        # Its outcomes cannot be listed.
        and (name, problem.name) != ("exact", "mixed")
    ]
    return pytest.mark.parametrize(("name", "problem"), pairs)


def _affordable(name, problem):
    """ARSM would take 2,416 rows for one replicate of 70 categories."""
    if name in ("ars", "arsm") and problem.name == "single":
        return replace(problem, fields={"action_mask": np.arange(70) % 18 == 1})
    return problem


every_pair = for_pairs()
every_table_pair = for_pairs(lambda entry, problem: isinstance(problem, TableProblem))


def choice(name):
    """The estimator, with a `tau` that would show a factor left out."""
    return {"name": name} | ({"tau": TAU} if "tau" in CATALOG[name].options.model_fields else {})


def policy_of(problem):
    return read_ask(on_the_wire(problem.with_function()), LIMITS).estimate.policy


def budget(name, problem, samples, replicates=1):
    """`samples`, or as many more as that many replicates take."""
    policy = policy_of(problem)
    if name == "exact":
        return int(policy.largest_support)
    cost = CATALOG[name].cost(policy, dict(CATALOG[name].options()))
    return max(samples, cost.least_samples, cost.shared_rows + cost.rows * replicates)


def bent(problem):
    return replace(problem, bend=3.0) if isinstance(problem, TableProblem) else problem


def run_weighing(request, answer):
    """The reply to a batch, and each problem's sum of weight x reward and number of rows."""
    estimate, questions = questions_of(request)
    problems = estimate.policy.problems
    sums, rows = np.zeros(problems), np.zeros(problems, int)
    answered = [(question, as_answer(answer(question))) for question in questions]
    for question, (rewards, *_) in answered:
        sums += np.bincount(question.problems, question.weights * rewards, problems)
        rows += np.bincount(question.problems, minlength=problems)
    return reply_from(estimate, answered), sums, rows


def with_noise(answer, scale=1.0):
    """Every row's reward, and every entry of its gradient, gets noise of its own."""
    rng = np.random.default_rng(0)

    def add(values):
        return values + scale * rng.normal(size=values.shape)

    def noisy(question):
        answered = answer(question)
        return tuple(map(add, answered)) if isinstance(answered, tuple) else add(answered)

    return noisy


@cache
def _reference(name, problem_name):
    return reference_draws(name, bent(problem_named(problem_name)))


def assert_on_target(name, problem, gradients, *expected_rewards):
    """Against the exact values or, for a biased estimator, its reference on `bent(problem)`."""
    if CATALOG[name].unbiased:
        assert_unbiased(gradients, problem.gradient)
    else:
        assert standard_errors_apart(gradients, _reference(name, problem.name)[0]) < LIMIT
    for estimates in expected_rewards:
        if name == "gumbel_softmax":
            assert standard_errors_apart(estimates, _reference(name, problem.name)[1]) < LIMIT
        else:
            assert_unbiased(estimates, problem.value)


def assert_honest_variance(name, reply):
    gradients, reported = reply["gradient"], reply["diagnostics"]["variance"]
    if gradients.var(0).sum() < 1e-20:
        assert not (reported > 1e-20).any()
        return
    # Each repeat's squared error less its reported variance has a mean of 0. The slack is for the
    # jackknife and for `auto`, whose variances are approximate.
    errors = np.square(gradients - gradients.mean(0)).reshape(len(gradients), -1).sum(1)
    known = ~np.isnan(reported)
    assert known.mean() > 0.9
    gaps = (reported - errors)[known] / errors[known].mean()
    slack = {"auto": 0.25, "rloo": 0.1}.get(name, 0.0)
    assert abs(gaps.mean()) < slack + LIMIT * gaps.std() / np.sqrt(len(gaps))
    assert 0.67 <= variance_ratio(reply) <= 1.5
