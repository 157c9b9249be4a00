"""Every estimator in the catalog has the mean that it claims, and the variance that it reports."""

from dataclasses import replace

import numpy as np
import pytest

from gradmill_engine.estimators import registry, scores
from gradmill_protocol.catalog.estimators import CATALOG
from tests.engine.conformance.checks import LIMIT, ROUNDING, standard_errors_off, variance_ratio
from tests.engine.conformance.pairs import (
    ALL_PROBLEMS,
    assert_honest_variance,
    assert_on_target,
    bent,
    budget,
    choice,
    every_pair,
    for_pairs,
    problem_named,
    run_weighing,
    with_noise,
)
from tests.engine.conformance.references import REFERENCES
from tests.support.engine import from_function, from_tables


def test_every_distribution_has_a_problem_and_every_biased_estimator_a_reference():
    served = {name for entry in CATALOG.values() for name in entry.distributions}
    assert served == {problem.family for problem in ALL_PROBLEMS}
    assert REFERENCES.keys() == {name for name, entry in CATALOG.items() if not entry.unbiased}


@every_pair
def test_the_least_budget_is_on_target(name, problem):
    samples = budget(name, problem, 1)
    copies = 20 if name == "exact" else min(12_000, 48_000 // samples)
    request = problem.with_function(copies, estimator=choice(name), samples=samples, seed=1)
    reply, sums, _ = run_weighing(request, bent(problem).answer)
    assert_on_target(name, problem, reply["gradient"], reply["expected_reward"], sums)


@every_pair
def test_mean_weights_evaluations_and_error_bars(name, problem):
    samples = budget(name, problem, 40, replicates=16)
    copies = 20 if name == "exact" else 800
    request = problem.with_function(copies, estimator=choice(name), samples=samples, seed=3)
    reply, sums, rows = run_weighing(request, bent(problem).answer)
    assert_on_target(name, problem, reply["gradient"], reply["expected_reward"], sums)
    assert_honest_variance(name, reply)
    np.testing.assert_array_equal(reply["diagnostics"]["evaluations"], rows)
    assert rows.max() <= samples
    if CATALOG[name].unbiased:
        widths = reply["diagnostics"]["interval"]
        covered = np.abs(reply["gradient"] - problem.gradient) <= widths + ROUNDING
        # At 16 to 40 replicates, skewed estimates cost a 95% interval some of its coverage.
        assert covered[~np.isnan(widths)].mean() > 0.85
    assert reply["unbiased"] == CATALOG[name].unbiased
    assert reply["estimator"] == name or name == "auto"


# VIMCO's objective is not linear in the rewards, so noise changes it.
@for_pairs(
    lambda entry, problem: (
        not (entry.needs_deterministic or entry.other_objective)
        and problem.name in ("ragged", "bits", "poisson", "normal")
    )
)
def test_a_noisy_reward_adds_no_bias_and_shows_in_the_variance(name, problem):
    fields = {"estimator": choice(name), "samples": budget(name, problem, 32, 16), "seed": 13}
    request = problem.with_function(800, deterministic=False, **fields)
    reply, sums, _ = run_weighing(request, with_noise(bent(problem).answer, scale=2.0))
    assert_on_target(name, problem, reply["gradient"], sums)
    assert_honest_variance(name, reply)
    assert "exact" not in reply["diagnostics"]["status"]


@pytest.mark.parametrize("name", ["reinforce", "rloo"])
def test_reported_variance_errs_on_the_safe_side_for_a_fair_coin(name):
    coins = {"logits": np.zeros((40000, 1)), "distribution": "bernoulli", "batched": True}
    table = np.tile([1.0, 2.0], (40000, 1, 1))
    reply = from_tables(
        coins | {"reward": {"table": table}, "estimator": name, "samples": 64, "seed": 4}
    )
    assert 0.8 <= variance_ratio(reply) <= 2.1


@pytest.mark.parametrize("problem", ALL_PROBLEMS, ids=lambda problem: problem.name)
def test_the_bias_check_rejects_rloo_divided_by_n(problem, monkeypatch):
    def shrunk(context, rows, answers):
        rewards = answers.rewards * (1 - 1 / context.samples)
        return scores.tell_rloo(context, rows, replace(answers, rewards=rewards))

    monkeypatch.setitem(
        registry.ESTIMATORS, "rloo", replace(registry.ESTIMATORS["rloo"], tell=shrunk)
    )
    request = problem.with_function(6000, estimator="rloo", samples=4, seed=1)
    gradients = from_function(request, problem.answer)["gradient"]
    assert standard_errors_off(gradients, problem.gradient) > LIMIT


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_is_not_met_by_the_true_gradient(name):
    problem = problem_named("bits")
    with pytest.raises(AssertionError):
        assert_on_target(name, problem, np.stack([problem.gradient] * 2))
