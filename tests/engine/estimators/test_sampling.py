"""The samplers and integrals under the estimators, against enumeration and mpmath."""

import itertools

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats

from gradmill_engine.distributions import Categorical
from gradmill_engine.distributions.reals import log_gamma_slope
from gradmill_engine.estimators.parts.race import SetIntegral, run_race
from gradmill_engine.estimators.without_replacement import Beam
from gradmill_protocol.work.layout import Layout
from tests.engine.conformance.checks import assert_unbiased
from tests.engine.estimators.support import noise_for

LOGITS = torch.tensor([[[0.3, -np.inf, -0.6], [1.0, 0.0, 0.0], [-0.2, 0.9, 0.4]]]).double()
CATEGORICAL = Categorical(LOGITS, Layout("categorical", (3, 3)))
JOINT = torch.einsum("a,b,c->abc", *LOGITS[0].softmax(1)).flatten().numpy()


def numbers(samples):
    return (samples @ torch.tensor([9, 3, 1])).numpy()


def test_a_race_draws_without_replacement():
    race = run_race(CATEGORICAL.log_probs, noise_for(60_000), 2)
    first, second = numbers(race.samples[0]).T
    chances = JOINT * ((JOINT / (1 - JOINT)).sum() - JOINT / (1 - JOINT))
    assert (first != second).all()
    assert_unbiased(np.eye(27)[first], JOINT)
    assert_unbiased(np.eye(27)[second], chances)
    np.testing.assert_allclose(race.log_probs[0, :, 1].exp(), JOINT[second])
    np.testing.assert_allclose(race.log_mass_outside[0].exp(), 1 - JOINT[first] - JOINT[second])
    # Weighted by the chance of arriving before the cutoff, the arrivals sum to the whole mass.
    probs = race.log_probs[0].exp()
    weights = probs / -torch.expm1(-probs * race.log_cutoff[0, :, None].exp())
    assert_unbiased(weights.sum(1).numpy(), 1.0)


@pytest.mark.parametrize("k", [18, 19, 40])
def test_a_race_past_the_support_lists_it_once(k):
    race = run_race(CATEGORICAL.log_probs, noise_for(1), k)
    live = race.log_probs[0, 0] > -torch.inf
    assert sorted(numbers(race.samples[0, 0, live])) == list(np.flatnonzero(JOINT))
    assert race.log_cutoff == torch.inf and race.log_mass_outside == -torch.inf


@pytest.mark.parametrize("k", [1, 2, 5, 17])
def test_a_beam_keeps_the_likeliest_and_draws_from_the_rest(k):
    beam = Beam(CATEGORICAL, k)
    kept = numbers(beam.outcomes()[0])
    assert len(set(kept)) == k
    np.testing.assert_allclose(JOINT[kept], np.sort(JOINT)[::-1][:k])
    np.testing.assert_allclose(beam.log_probs[0].exp(), JOINT[kept])
    outside = np.where(np.isin(np.arange(27), kept), 0, JOINT)
    np.testing.assert_allclose(beam.log_mass_outside.exp(), outside.sum())
    drawn = numbers(beam.draw_outside(noise_for(30_000))[0])
    assert_unbiased(np.eye(27)[drawn], outside / outside.sum())


def chance_of_set(probs, outside):
    """By inclusion-exclusion: that all of `probs` arrive before anything outside."""
    subsets = (s for n in range(len(probs) + 1) for s in itertools.combinations(probs, n))
    return mpmath.fsum((-1) ** len(s) * outside / (outside + mpmath.fsum(s)) for s in subsets)


@pytest.mark.parametrize(
    "logs",
    [
        [-7, -7],
        [-40] * 6,
        [-1e-9, -22, -23, -24],
        [-0.7, -1.5, -1.3],
        [-0.1, -30, -3, -90],
        [-3, -80],
    ],
)
def test_set_weights_match_inclusion_exclusion(logs):
    with mpmath.workdps(150):
        probs = [mpmath.exp(log) for log in logs]
        outside = 1 - mpmath.fsum(probs)
        whole = chance_of_set(probs, outside)
        single = probs[0] * chance_of_set(probs[1:], outside) / whole
        pair = probs[0] * probs[1] * chance_of_set(probs[2:], outside) / whole
        log_outside = torch.tensor(float(mpmath.log(outside)), dtype=torch.float64)
    integral = SetIntegral(torch.tensor(logs, dtype=torch.float64), log_outside)
    density, weights = integral.rule(integral.find_window())
    found = [density @ weights[:, 0], density @ (weights[:, 0] * weights[:, 1])]
    np.testing.assert_allclose(found, [float(single), float(pair)], rtol=1e-9)


@pytest.mark.parametrize("k", [2, 16, 256, 16384])
@pytest.mark.parametrize("spread", [0.0, 3.0, 30.0])
def test_set_weights_sum_to_one(k, spread):
    logits = spread * torch.from_numpy(np.random.default_rng(0).normal(size=(1, 1, 20_000)))
    race = run_race(logits.log_softmax(2), noise_for(2), k)
    integral = SetIntegral(race.log_probs, race.log_mass_outside)
    density, weights = integral.rule(integral.find_window())
    np.testing.assert_allclose((density * weights.sum(3)).sum(2), 1, rtol=1e-9)


@pytest.mark.parametrize("concentration", [np.exp(-4), 0.1, 0.3, 1.0, 4.0, 50.0, 3000.0])
def test_gamma_slope_matches_the_derivative_of_the_cdf(concentration):
    samples = stats.gamma.ppf([1e-5, 0.01, 0.2, 0.38, 0.5, 0.8, 0.99, 1 - 1e-9], concentration)
    with mpmath.workdps(30):
        a, step = mpmath.mpf(concentration), mpmath.mpf("1e-9")
        expected = [
            (mpmath.gammainc(a - step, 0, x, True) - mpmath.gammainc(a + step, 0, x, True))
            / (2 * step * mpmath.exp(a * mpmath.log(x) - x - mpmath.loggamma(a)))
            for x in samples
        ]
    found = log_gamma_slope(torch.tensor(np.array([concentration])), torch.tensor(samples).log())
    np.testing.assert_allclose(found, np.array(expected, float), rtol=1e-6)
