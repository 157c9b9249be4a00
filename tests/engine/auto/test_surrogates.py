"""The facts that make a surrogate harmless, checked to rounding instead of by sampling."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch

from gradmill_engine.backend.arrays import CPU_BACKEND
from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.surrogates.blend import GroupSmoother, KernelSmoother
from gradmill_engine.surrogates.cholesky import PanelCholesky, inverse_cholesky, panels_of
from gradmill_engine.surrogates.designs.categories import count_differences
from gradmill_engine.surrogates.fit import (
    expectation_from_past,
    fit_surrogate,
    open_design,
    past_of,
)
from gradmill_engine.surrogates.kernels import PARTS, centred_grams, quadratic_forms
from gradmill_engine.surrogates.past import USUAL_VARIANCES, Past
from gradmill_engine.surrogates.priors import choose_priors
from gradmill_protocol.work.layout import Layout

_generator = torch.Generator().manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    """Otherwise a test's numbers would depend on which tests ran before it."""
    _generator.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=_generator, dtype=torch.float64)


class Space(NamedTuple):
    """Every outcome of a small policy, in a random order, with a reward for each."""

    policy: Bernoulli | Categorical
    outcomes: torch.Tensor
    rewards: torch.Tensor

    def exactly(self, values):
        weighted = self.policy.log_prob(self.outcomes).exp() * values
        return weighted.sum(1), self.policy.weighted_score(self.outcomes, weighted)


def space_of(variables, categories):
    outcomes = torch.tensor([list(itertools.product(range(categories), repeat=variables))])
    outcomes = outcomes[:, torch.randperm(outcomes.shape[1], generator=_generator)]
    effects = normal(variables, categories)[torch.arange(variables), outcomes].sum(2)
    rewards = effects + 0.5 * normal(*effects.shape)
    if categories == 2:
        policy = Bernoulli(normal(1, variables), Layout("bernoulli", (variables,)))
        return Space(policy, outcomes.double(), rewards)
    layout = Layout("categorical", (variables, categories))
    return Space(Categorical(normal(1, variables, categories), layout), outcomes, rewards)


SPACES = {"categories": space_of(4, 3), "bits": space_of(6, 2), "one variable": space_of(1, 40)}
every_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
with_and_without_a_past = pytest.mark.parametrize("remembers", [False, True])


def fit(space, chosen, rewards, remembers, fitted=None, dtype=torch.float64):
    """The surrogate that omits the last fitted one of these outcomes."""
    fitted, layout = fitted or len(chosen), space.policy.layout
    omitted = (torch.arange(fitted) == fitted - 1).double()[None]
    past = Past(
        space.outcomes[:, -31:],
        space.rewards[:, -31:],
        torch.arange(31)[None] < 25,
        torch.tensor([USUAL_VARIANCES], dtype=torch.float64),
    )
    priors = choose_priors(fitted, layout.variables, layout.categories, 0)
    samples = space.outcomes[:, chosen]
    return fit_surrogate(
        space.policy, samples, rewards, omitted, priors, past if remembers else None, dtype
    )


@every_space
@with_and_without_a_past
@pytest.mark.parametrize("rows", [8, 30])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float64, 1e-6), (torch.float32, 1e-3)])
def test_a_reward_has_no_say_in_its_own_prediction(space, remembers, rows, dtype, rounding):
    rewards = space.rewards[:, :rows]
    changed = rewards + 5 * (torch.arange(rows) == 3)
    first, second = (
        f - fit(space, range(rows), f, remembers, dtype=dtype).held_out for f in (rewards, changed)
    )
    assert (first - second)[0, 3].abs() < rounding
    assert (first - second).abs().max() > 0.1


@every_space
@with_and_without_a_past
def test_the_mean_and_gradient_are_those_of_the_function_that_predicts_other_outcomes(
    space, remembers
):
    """Scoring every outcome lists the surrogate's values. Any may be the omitted row instead."""
    everything = range(space.rewards.shape[1])
    whole = fit(space, everything, space.rewards, remembers, fitted=21)
    value, gradient = space.exactly(space.rewards - whole.residuals)
    torch.testing.assert_close(tuple(whole.expectation), (value, gradient), rtol=0, atol=1e-6)
    assert gradient.abs().max() > 0.001
    for omitted in (20, 25, 33):
        chosen = [*range(20), omitted]
        held_out = fit(space, chosen, space.rewards[:, chosen], remembers).held_out[0, -1]
        assert held_out.item() == pytest.approx(whole.residuals[0, omitted].item(), abs=1e-6)


@pytest.mark.parametrize("space", ["categories", "bits"])
@pytest.mark.parametrize("part", range(len(PARTS)), ids=PARTS)
def test_each_kernel_is_a_covariance_whose_expectation_is_known(space, part):
    space = SPACES[space]
    design = open_design(space.policy, space.outcomes, neighbours=True).in_float64()
    distances, count = design.distances(design), space.outcomes.shape[1]
    only = np.eye(len(PARTS))[None, :, part, None]
    kernel = np.concatenate([distances.values(only * row) for row in np.eye(count)])
    assert np.linalg.eigvalsh(kernel).min() > -1e-10
    assert kernel.diagonal().mean() == pytest.approx(1)
    duals = normal(1, count).numpy()
    found = tuple(map(torch.from_numpy, design.expectation(only * duals)))
    torch.testing.assert_close(found, space.exactly(torch.from_numpy(duals @ kernel)))
    contrast = duals - duals.mean()
    form = (contrast @ kernel @ contrast.T).item()
    assert quadratic_forms([distances], contrast[None])[0, 0, part] == pytest.approx(form)
    (gram,) = centred_grams([distances], only.mT, torch.float64)
    assert (contrast @ gram[0, 0].numpy() @ contrast.T).item() == pytest.approx(form)


@pytest.mark.parametrize(("variables", "categories"), [(9, 2), (5, 3)])
def test_panels_stand_for_the_whole_matrix(variables, categories):
    space, old, new = space_of(variables, categories), 200, 30
    design = open_design(space.policy, space.outcomes[:, : old + new], neighbours=True)
    panels, last = panels_of(design, 100, old), design.take(slice(old, None))
    assert len(panels) == 3
    whole, vectors = design.distances(design), normal(1, 2, old + new).numpy()
    contrasts = vectors[..., :old] - vectors[..., :old].mean(2, keepdims=True)
    torch.testing.assert_close(
        quadratic_forms(panels, contrasts),
        quadratic_forms([whole.part(slice(old), slice(old))], contrasts),
    )

    grams = centred_grams([*panels, last.distances(last)], np.ones((1, 1, 5)), torch.float64)
    matrix = np.zeros((old + new, old + new))
    for gram in grams:
        gram.diagonal(dim1=2, dim2=3).add_(1)
        rows, columns = gram.shape[2:]
        matrix[-columns:, -columns:][:rows] = gram[0, 0].numpy()
    matrix = np.triu(matrix) + np.triu(matrix, 1).T
    # Whatever centres the kernel, a contrast does not see it.
    contrast = vectors[0] - vectors[0].mean(1, keepdims=True)
    (dense,) = centred_grams([whole], np.ones((1, 1, 5)), torch.float64)
    difference = matrix - np.eye(old + new) - dense[0, 0].numpy()
    assert abs(contrast @ difference @ contrast.T).max() < 1e-9

    factor = PanelCholesky([gram[:, 0] for gram in grams], len(panels), CPU_BACKEND)
    earlier, later, across = vectors[..., :old], vectors[..., old:], matrix[:old, old:]
    inverse, (whitened, predicted) = np.linalg.inv(matrix[:old, :old]), factor.whiten(earlier)
    torch.testing.assert_close(
        (predicted, factor.solve(whitened, later), grams[-1][0, 0].numpy()),
        (
            earlier @ inverse @ across,
            (earlier - later @ across.T) @ inverse,
            matrix[old:, old:] - across.T @ inverse @ across,
        ),
    )


@pytest.mark.parametrize("shape", [(3, 1, 9), (5, 600, 40), (1, 30, 400)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_differences_are_counted_alike_in_blocks(shape, dtype):
    columns = torch.randint(9, shape, generator=_generator).to(dtype)
    differs = columns[..., None] != columns[:, :, None]
    expected = torch.stack([differs.sum(1), (differs[:, 1:] | differs[:, :-1]).sum(1)])
    assert torch.equal(count_differences(columns, columns, True, CPU_BACKEND), expected.float())


def test_group_means_are_the_kernel_regression_on_one_variable():
    categories = torch.randint(6, (2, 15), generator=_generator)
    variances, targets = normal(2, 3).exp(), normal(2, 1, 4, 15).numpy()
    same = (categories[..., None] == categories[:, None])[:, None]
    root = inverse_cholesky(same * variances[..., None, None] + torch.eye(15))
    dense = KernelSmoother(root, CPU_BACKEND)
    quick = GroupSmoother(categories, variances.numpy(), CPU_BACKEND)
    torch.testing.assert_close(quick.residuals(targets), dense.residuals(targets))
    torch.testing.assert_close(quick.diagonal, dense.diagonal)
    torch.testing.assert_close(quick.log_determinant, dense.log_determinant)
    regressions, rows = np.array([2, 1]), np.array([[0, 9], [14, 3]])
    torch.testing.assert_close(quick.columns(regressions, rows), dense.columns(regressions, rows))


@pytest.mark.parametrize(("count", "rows"), [(1, 5), (1, 131), (30, 70)])
def test_the_inverse_factor_inverts(count, rows):
    features = normal(count, rows, 9)
    matrices = features @ features.mT + torch.eye(rows)
    root = inverse_cholesky(matrices)
    torch.testing.assert_close(root.mT @ root, matrices.inverse())
    assert not inverse_cholesky(-matrices).diagonal(dim1=1, dim2=2).log().sum(1).isfinite().any()


@pytest.mark.parametrize("space", ["categories", "bits"])
def test_stored_rows_alone_give_the_gradient_of_a_reward_that_they_pin_down(space):
    space = SPACES[space]
    rewards = 7 + space.outcomes.double() @ normal(space.outcomes.shape[2])
    past = past_of(space.policy, space.outcomes[:, :40], rewards[:, :40])
    found = expectation_from_past(space.policy, past)
    torch.testing.assert_close(tuple(found), space.exactly(rewards), rtol=0, atol=0.01)


def test_a_problem_is_fitted_alike_whichever_priors_its_neighbours_call_for():
    """One reward is additive and the other is noise, so later stages serve only one of them."""
    space, rows = SPACES["categories"], 40
    samples = space.outcomes[:, :rows].expand(2, -1, -1)
    rewards = torch.cat([samples[:1].sum(2) + 0.01 * normal(1, rows), normal(1, rows)])
    omitted = torch.full_like(rewards, 1 / rows)
    stages, layout = choose_priors(rows, 4, 3, 8), space.policy.layout
    logits = normal(2, 4, 3)

    def figures(part):
        policy = Categorical(logits[part], layout)
        arguments = samples[part], rewards[part], omitted[part], stages, None, torch.float64
        fitted = fit_surrogate(policy, *arguments)
        shared = fitted.blend.mutual_dependence(samples[part, 0].numpy())
        return fitted.held_out, fitted.expectation.gradient, torch.from_numpy(shared)

    alone = zip(figures(slice(0, 1)), figures(slice(1, 2)), strict=True)
    torch.testing.assert_close(figures(slice(2)), tuple(map(torch.cat, alone)))
