"""A short, seeded run of `make bench-coverage`."""

import numpy as np
import pytest
import torch

from benchmarks.coverage.awkward import LEAST_COVERAGE, measure, sweep
from benchmarks.coverage.policies import POLICIES, policy_named
from benchmarks.coverage.rewards import JACKPOT, REWARDS
from gradmill_engine.diagnostics import results
from gradmill_protocol.work.layout import DISTRIBUTIONS

REPEATS = 100
# The worst of up to 400 entries, each measured on so few repeats, reads this much too low.
SAMPLING_ERROR = 0.05


def test_there_is_a_policy_for_every_distribution():
    assert {name.partition("/")[0] for name in POLICIES} == set(DISTRIBUTIONS)


@pytest.mark.parametrize("name", POLICIES)
def test_the_listed_outcomes_hold_all_the_mass(name):
    for variable in policy_named(name).variables:
        assert float(variable.probs.sum()) == pytest.approx(1, abs=1e-9)
        assert float((variable.probs @ variable.scores).abs().max()) < 1e-7


def test_the_exact_gradient_of_a_normal_is_right():
    policy = policy_named("normal/one")
    value, gradient = policy.exact(policy.variables[0].outcomes[:, 0].exp())
    np.testing.assert_allclose([value, *gradient[0]], [np.exp(0.5)] * 3, rtol=1e-6)
    assert gradient.dtype == torch.float64


@pytest.mark.parametrize(("samples", "steps"), [(16, (0, 3, 6)), (64, (4, 10)), (256, (8,))])
def test_the_default_covers_awkward_rewards(samples, steps):
    """Each policy meets a few of the rewards, and other ones at each budget."""
    names, cells = list(REWARDS), {}
    for number, policy in enumerate(POLICIES):
        rewards = [names[(number + step) % len(names)] for step in steps]
        cells |= sweep("auto", [policy], rewards, samples, REPEATS)
    assert len(cells) > 0.75 * len(steps) * len(POLICIES)
    least = LEAST_COVERAGE[samples] - SAMPLING_ERROR
    assert {name: str(cell) for name, cell in cells.items() if cell.worst_excused < least} == {}
    assert np.mean([cell.worst for cell in cells.values()]) >= 0.95
    assert np.mean([cell.expected_reward for cell in cells.values()]) >= 0.95
    assert np.mean([cell.ok for cell in cells.values()]) >= 0.9
    assert np.median([cell.width for cell in cells.values()]) < 4


@pytest.mark.parametrize("samples", [64, 256])
@pytest.mark.parametrize(("regime", "reward"), [("peaked", "skewed"), ("saturated", "penalty")])
def test_an_item_that_matters_in_a_place_it_never_took_is_covered(regime, reward, samples):
    found = measure("auto", f"ranking/{regime}", REWARDS[reward], samples, 1000)
    assert found.worst >= LEAST_COVERAGE[samples]


def test_narrow_intervals_are_caught(monkeypatch):
    monkeypatch.setattr(results, "student_quantile", lambda degrees: 0.5)
    assert measure("rloo", "normal/two", REWARDS["noisy"], 64, REPEATS).worst_excused < 0.7


def test_a_jackpot_that_was_never_drawn_is_the_exception():
    assert measure("rloo", "bernoulli/flat", JACKPOT, 64, REPEATS).worst < 0.3
