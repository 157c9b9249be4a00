"""The two facts that make a surrogate harmless, checked to rounding instead of by sampling."""

import itertools

import pytest
import torch

from gradmill_engine.distributions import Categorical
from gradmill_engine.estimators.auto.draws import Draws
from gradmill_engine.estimators.auto.history import USUAL_VARIANCES, Past
from gradmill_engine.surrogates.feature_fit import fit_features
from gradmill_engine.surrogates.kernel_fit import fit_kernel, fit_kernel_with_past
from gradmill_engine.surrogates.kernels import PARTS, expected_slopes, kernel_parts
from gradmill_protocol.work.layout import Layout

VARIABLES, CATEGORIES = 4, 3
OUTCOMES = torch.tensor([list(itertools.product(range(CATEGORIES), repeat=VARIABLES))])
_generator = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=_generator, dtype=torch.float64)


POLICY = Categorical(normal(1, VARIABLES, CATEGORIES), Layout("categorical", (4, 3)))
REWARDS = POLICY.lookup(normal(1, VARIABLES, CATEGORIES), OUTCOMES).sum(2) + 0.5 * normal(1, 81)
ORDER = torch.randperm(81, generator=_generator)
PAST = Past(
    OUTCOMES[:, ORDER[50:]],
    REWARDS[:, ORDER[50:]],
    torch.arange(31)[None] < 25,
    torch.tensor([USUAL_VARIANCES], dtype=torch.float64),
    torch.zeros(1),
)
FITS = {
    "kernel": fit_kernel,
    "history": lambda *given: fit_kernel_with_past(*given, PAST)[0],
    "features": lambda *given: fit_features(*given, singles=8, pairs=10),
}


def fit(name, chosen, rewards):
    """The surrogate that omits the last of these outcomes."""
    omitted = (torch.arange(len(chosen)) == len(chosen) - 1).double()[None]
    return FITS[name](
        POLICY, Draws(OUTCOMES[:, chosen], None, None, omitted, omitted, None), rewards
    )


def exact_gradient(values):
    return POLICY.weighted_score(OUTCOMES, POLICY.log_prob(OUTCOMES).exp() * values)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("rows", [8, 30])
def test_a_reward_has_no_say_in_its_own_prediction(name, rows):
    rewards = REWARDS[:, ORDER[:rows]]
    changed = rewards + 5 * (torch.arange(rows) == 3)
    first, second = (f - fit(name, ORDER[:rows], f).held_out for f in (rewards, changed))
    assert (first - second)[0, 3].abs() < 1e-6
    assert (first - second).abs().max() > 0.1


@pytest.mark.parametrize("name", FITS)
def test_the_slopes_are_those_of_the_function_that_predicts_undrawn_outcomes(name):
    """Each outcome in turn is the omitted row, which lists the surrogate's values."""
    kept, undrawn = ORDER[:20], ORDER[20:]
    fits = [
        fit(name, chosen, REWARDS[:, chosen])
        for chosen in (torch.cat([kept, outcome[None]]) for outcome in undrawn)
    ]
    values = REWARDS.clone()
    values[0, kept] -= fits[0].residuals[0, :-1]
    values[0, undrawn] -= torch.stack([each.held_out[0, -1] for each in fits])
    gradient = POLICY.through_softmax(fits[0].slopes)
    torch.testing.assert_close(gradient, exact_gradient(values), rtol=0, atol=1e-6)
    assert gradient.abs().max() > 0.05


@pytest.mark.parametrize("part", range(len(PARTS)), ids=PARTS)
def test_each_kernel_is_a_covariance_whose_expectation_is_known(part):
    kernel = kernel_parts(OUTCOMES, CATEGORIES)[:, part]
    assert torch.linalg.eigvalsh(kernel).min() > -1e-10
    assert kernel[0].diagonal().mean().item() == pytest.approx(1)
    duals = torch.zeros(1, len(PARTS), 81, dtype=torch.float64)
    duals[:, part] = normal(81)
    gradient = POLICY.through_softmax(expected_slopes(POLICY, OUTCOMES, duals))
    torch.testing.assert_close(gradient, exact_gradient(duals[:, part] @ kernel[0]))
