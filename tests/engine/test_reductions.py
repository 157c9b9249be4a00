"""The closed forms, against the dense computations that they stand for."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from gradmill_engine import randomness
from gradmill_engine.distributions import Bernoulli, Categorical, Distribution
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.estimation import tables
from gradmill_engine.estimation.tables import TableReward
from gradmill_engine.reductions import Covariance
from gradmill_protocol.work.layout import Layout
from tests.support.engine import from_tables, validated

generator = torch.Generator()


@pytest.fixture(autouse=True)
def seeded():
    generator.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def draws(categories, *shape):
    if categories is None:
        coins = torch.randint(2, (2, *shape, 3), generator=generator).double()
        return Bernoulli(randn(2, 3), Layout("bernoulli", (3,))), coins
    distribution = Categorical(randn(2, 3, categories), Layout("categorical", (3, categories)))
    return distribution, torch.randint(min(categories, 9), (2, *shape, 3), generator=generator)


def jackknifed_rloo(scores, rewards):
    def rloo(kept):
        centred = rewards[:, kept] - rewards[:, kept].mean(1, keepdim=True)
        return torch.einsum("bn,bn...->b...", centred, scores[:, kept]) / (len(kept) - 1)

    everyone = list(range(rewards.shape[1]))
    left_out = torch.stack([rloo(everyone[:i] + everyone[i + 1 :]) for i in everyone])
    return rloo(everyone), left_out.var(0, correction=0) * (len(everyone) - 1)


@pytest.mark.parametrize("dense_scores", [False, True])
@pytest.mark.parametrize("cuts", [(0, 12), (0, 1, 7, 12)])
@pytest.mark.parametrize("categories", [None, 4, 50])
def test_rloo_and_its_jackknife(categories, cuts, dense_scores, monkeypatch):
    distribution, samples = draws(categories, 12)
    if dense_scores:
        monkeypatch.setattr(type(distribution), "power_sums", Distribution.power_sums)
    rewards = randn(2, 12) + 5
    merged, *later = (
        Covariance.of(distribution, samples[:, a:b], rewards[:, a:b], whole=len(cuts) == 2)
        for a, b in itertools.pairwise(cuts)
    )
    for part in later:
        merged = merged.merge(part)
    summary = merged.summarise()
    found = summary.gradient, summary.variance
    if summary.categories is not None:
        found = [randn(2, 3, 50).zero_().scatter_add_(2, summary.categories, x) for x in found]
    expected = jackknifed_rloo(distribution.score(samples), rewards)
    torch.testing.assert_close(tuple(found), expected, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("rows", [1, 5])
def test_categorical_sums_match_the_dense_ones(rows):
    distribution, samples = draws(4, 6, rows)
    weights = randn(2, 6, rows)
    dense = Distribution.replicate_sums(distribution, samples, weights)
    torch.testing.assert_close(distribution.replicate_sums(samples, weights), dense)
    flat = distribution.weighted_score(samples.flatten(1, 2), weights.flatten(1))
    torch.testing.assert_close(flat, dense[0])


@pytest.mark.parametrize("categories", [40, 5000, 5120])
def test_the_ends_of_the_cdf_fall_on_allowed_categories(categories):
    masses = randn(1, 1, categories).exp()
    masses[..., :3] = masses[..., -2:] = 0
    levels = torch.tensor([[[0.0], [0.37], [1 - 2.0**-53]]], dtype=torch.float64)
    middle = int((masses.cumsum(-1) <= 0.37 * masses.sum()).sum())
    assert invert_cdf(masses, levels).flatten().tolist() == [3, middle, categories - 3]


@pytest.mark.parametrize("few_bits_from", [0, np.inf], ids=["few_bits", "float64"])
def test_both_kinds_of_draw_give_categories_at_their_rates(few_bits_from, monkeypatch):
    monkeypatch.setattr(randomness, "_WORTH_COARSE_DRAWS", few_bits_from)
    edges = torch.tensor([[[0.0, 0.2, 0.2, 0.7, 1.0]]], dtype=torch.float64)
    drawn = randomness.Generator(0, 0, 0).count_edges_passed(edges, 10**6)
    counts = np.bincount(drawn.flatten().numpy(), minlength=6)
    assert not counts[[0, 2, 5]].any()
    assert stats.chisquare(counts[[1, 3, 4]], [2e5, 5e5, 3e5]).pvalue > 1e-6


FACTORS = [([0], (2,)), ([3, 1], (3, 3)), ([1, 3], (3, 3)), ([2, 0, 3], (2, 2, 3)), ([1], (3,))]


def factored_request():
    """Four variables of sizes 2, 3, 2, 3, with factors, and the joint table that they sum to."""
    tables = [randn(2, *shape).numpy() for _, shape in FACTORS]
    outcomes = np.indices((2, 3, 2, 3))
    joint = sum(t[:, *outcomes[v]] for (v, _), t in zip(FACTORS, tables, strict=True))
    factors = [{"variables": v, "table": t} for (v, _), t in zip(FACTORS, tables, strict=True)]
    request = {"logits": randn(2, 2, 5).numpy(), "sizes": [2, 3], "batched": True, "seed": 0}
    return request | {"reward": {"factors": factors}}, request | {"reward": {"table": joint}}


@pytest.mark.parametrize("estimator", ["exact", "rloo"])
def test_factors_agree_with_their_joint_table(estimator, monkeypatch):
    factored, joint = (request | {"estimator": estimator} for request in factored_request())
    expected = from_tables(joint)
    # Makes the tables count as costly, so that they are read in several pieces.
    monkeypatch.setattr(tables, "BLOCK_ELEMENTS", 100)
    for key in ("gradient", "expected_reward"):
        np.testing.assert_allclose(from_tables(factored)[key], expected[key], atol=1e-12)


def test_the_multilinear_extension_and_its_gradient():
    factored, joint = factored_request()
    estimate = validated(factored)
    distribution = Categorical(torch.tensor(estimate.policy.logits), estimate.policy.layout)
    points = randn(2, 5, 4, 3).softmax(-1)
    points[:, :, ::2] = torch.nn.functional.pad(points[:, :, ::2, :2].softmax(-1), (0, 1))
    answers = TableReward(estimate.reward, slice(2), distribution).answer(points, True)
    leaf = points.clone().requires_grad_()
    vectors = [leaf[:, :, d, :size] for d, size in enumerate((2, 3, 2, 3))]
    table = torch.tensor(joint["reward"]["table"])
    values = torch.einsum("pabcd,pna,pnb,pnc,pnd->pn", table, *vectors)
    torch.testing.assert_close(answers.rewards, values)
    # Two extensions of one table may differ off the simplex, so compare slopes along it.
    slopes = torch.autograd.grad(values.sum(), leaf)[0]
    torch.testing.assert_close(*map(distribution.through_mean, (answers.gradients, slopes)))


@pytest.mark.parametrize("categories", [1, 2, 33, 64, 1000])
def test_many_draws_fall_where_searchsorted_puts_them(categories):
    masses = randn(2, 3, categories).exp() * (randn(2, 3, categories) > -0.5)
    masses[..., categories // 2] = 1
    levels = torch.rand((2, 500, 3), dtype=torch.float64, generator=generator)
    levels[:, 0], levels[:, 1] = 0, 1 - 2.0**-53
    cumulative = masses.cumsum(-1)
    targets = (levels.mT * cumulative[..., -1:]).contiguous()
    expected = torch.searchsorted(cumulative, targets, right=True).mT
    assert torch.equal(invert_cdf(masses, levels), expected)
