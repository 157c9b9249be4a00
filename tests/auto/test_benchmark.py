"""The yardsticks of the error benchmark."""

import numpy as np
import pytest

from benchmarks.error import rivals, training
from benchmarks.error.sizes import QUICK
from benchmarks.problems import NAMES, make
from tests.conformance.checks import assert_unbiased


@pytest.mark.parametrize("name", NAMES)
def test_the_exact_value_is_the_mean_reward_and_the_gradient_its_slope(name):
    problem, rng = make(name, "mid"), np.random.default_rng(0)
    rows = np.stack([rng.choice(len(p), 5000, p=p) for p in problem.probabilities()], 1)
    assert_unbiased(problem.reward(rows), problem.value())
    step = 1e-4 * rng.normal(size=problem.logits.shape)
    rise = problem.value(problem.logits + step) - problem.value(problem.logits - step)
    assert rise / 2 == pytest.approx((problem.gradient() * step).sum(), rel=1e-4)


def test_a_rival_that_reuses_repeats_gets_more_draws():
    flat, peaked = (
        rivals.draws_needed(make("nk30", regime), "rloo", QUICK, [64])[64]
        for regime in ("flat", "peaked")
    )
    assert flat == 64
    assert peaked > 3 * 64


def test_savings_are_counted_where_the_mean_reward_first_reaches_the_target():
    steps = np.arange(1.0, training.STEPS + 1)[None]
    rloo = training.Curves(rewards=steps, spent=12 * steps)
    assert training.savings(training.Curves(2 * steps, 8 * steps), rloo).tolist() == [4, 3, 2]
    assert not training.savings(training.Curves(steps / 2, 8 * steps), rloo).any()


def test_the_control_has_the_same_budget_and_pays_for_its_repeats():
    curves = training.Curves.of("maxcut50", "rloo", 0.01, QUICK, 1, training.HALF_BUDGET)
    assert curves.spent.tolist() == [list(range(8, 1601, 8))]
    best = training.best_control({0.2: [1.6, 1.2, 0.625], 0.4: [2.0, 1.5, 0.5]})
    assert best == {"rate": 0.2, "savings": [1.25, 1.2, 0.625]}
