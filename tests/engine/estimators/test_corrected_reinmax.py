"""`corrected_reinmax`, summed over all of its draws and flips, and on rewards that mislead it."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gradients.cases import Case
from gradmill_engine.distributions import open_distribution
from gradmill_engine.estimators import corrected_reinmax
from gradmill_engine.interface import Context, Feedback, Plan, Rows
from tests.engine.conformance.checks import assert_unbiased
from tests.engine.conformance.pairs import policy_of, problem_named
from tests.engine.conformance.problems import TableProblem, with_slopes
from tests.support.engine import from_function

NAME = "corrected_reinmax"
_RNG = np.random.default_rng(0)
BITS = TableProblem("bits", "bernoulli", np.array([0.4, -1.3]), _RNG.normal(size=(2, 2)), bend=3.0)
MASKED = {"action_mask": np.array([[1, 1, 1], [1, 0, 1]], bool)}
GRID = TableProblem(
    "grid", "categorical", _RNG.normal(size=(2, 3)), _RNG.normal(size=(3, 3)), MASKED, bend=3.0
)


def joint_draws(problem, probs, draws):
    """For one variable, the chance of each tuple of draws: a Latin hypercube's, for a bit."""
    for values in itertools.product(range(len(probs)), repeat=draws):
        chance = probs[list(values)].prod()
        if problem.distribution == "bernoulli":
            ones = np.clip(draws * probs[1] - np.arange(draws), 0, 1)
            orders = itertools.permutations(ones)
            chance = np.mean([np.where(values, each, 1 - np.array(each)).prod() for each in orders])
        if chance > 0:
            yield values, chance


def every_replicate(problem, draws):
    """Samples [N, draws + 1, D] with the flip last, and their chances."""
    probs = [p.numpy() for p in problem.probabilities(torch.tensor(problem.logits))]
    found = []
    for columns in itertools.product(*(joint_draws(problem, p, draws) for p in probs)):
        samples, chance = np.array([c[0] for c in columns]).T, np.prod([c[1] for c in columns])
        weights = {
            (d, k): p[x] * p[k] / (p[x] + p[k])
            for d, (p, x) in enumerate(zip(probs, samples[0], strict=True))
            for k in np.flatnonzero(p)
            if k != x
        }
        for (d, k), weight in weights.items():
            flipped = np.where(np.arange(len(probs)) == d, k, samples[0])
            found.append((np.vstack([samples, flipped]), chance * weight / sum(weights.values())))
    return map(np.array, zip(*found, strict=True))


@pytest.mark.parametrize("slopes_are", ["true", "wrong"])
@pytest.mark.parametrize(("draws", "replicates"), [(1, 1), (2, 1), (3, 1), (1, 2)])
@pytest.mark.parametrize("problem", [BITS, GRID], ids=["bits", "categories"])
def test_the_sum_over_every_draw_and_flip_is_the_exact_gradient(
    problem, draws, replicates, slopes_are
):
    """Each possible set of replicates shares a block, and so its gains, with four fixed others."""
    samples, chances = every_replicate(problem, draws)
    sets = np.array(list(itertools.product(range(len(samples)), repeat=replicates)))
    others = np.random.default_rng(0).integers(len(samples), size=(4, replicates))
    blocks = np.concatenate([sets[:, None], np.tile(others, (len(sets), 1, 1))], 1)
    samples = torch.tensor(samples[blocks]).flatten(0, 1).flatten(1, 2)
    policy, problems = policy_of(problem), np.arange(len(samples))
    policy = type(policy)(policy.layout, policy.logits.repeat(len(samples), 0))
    distribution = open_distribution(policy, slice(None), torch.device("cpu"))
    points = distribution.corners(distribution.as_samples(samples))
    rewards, slopes = with_slopes(problem.extension, points.flatten(0, 1).numpy())
    if slopes_are == "wrong":
        slopes = np.sin(7 * slopes + 1)
    learned = corrected_reinmax.ESTIMATOR.learner.initial(None)
    plan, budget = Plan(replicates, draws + 1, 0), samples.shape[1]
    context = Context(distribution, {}, plan, problems, 0, replicates, budget, True, learned, 0, {})
    memo = {"blocks": torch.tensor(problems // 5)[:, None].repeat(1, replicates)}
    feedback = Feedback(
        torch.tensor(rewards).view(points.shape[:2]), torch.tensor(slopes).view(points.shape)
    )
    findings = corrected_reinmax.tell(context, Rows(samples, 0.0, points, memo=memo), feedback)
    summary = findings.moments.summarise()
    assert summary.details["gain"][::5].abs().mean() > 0.01, "the slopes must have been in play"
    mean = np.tensordot(chances[sets].prod(1), summary.gradient[::5].numpy(), 1)
    np.testing.assert_allclose(mean, problem.gradient, rtol=0, atol=1e-12)


@pytest.mark.parametrize("samples", [2, 4])
@pytest.mark.parametrize("case", [Case("toy499x200", "flat"), Case("quad50", "mid", "random")])
def test_one_problem_without_state_is_safe_from_misleading_gradients(case, samples):
    ours = case.squared_error(1, 150, estimator=NAME, samples=samples)
    assert ours < 2.5 * case.squared_error(2000, 1, estimator="rloo", samples=samples)


@pytest.mark.parametrize("name", ["cos40", "chain20x8"])
def test_a_batch_or_a_state_teaches_the_gains(name):
    case, fields = Case(name, "mid"), {"estimator": NAME, "samples": 2}
    rloo = case.squared_error(1000, 1, estimator="rloo", samples=2)
    assert case.squared_error(100, 2, **fields) < rloo / 10
    errors = [error for error, _ in case.run(1, 60, state="new", **fields)]
    assert np.square(errors[20:]).sum() / 40 < rloo / 10


def test_each_problem_counts_on_its_own_scale():
    problem = replace(problem_named("bits"), bend=3.0)
    scales = 10.0 ** np.linspace(-30, 30, 40)

    def scaled(question):
        rewards, slopes = problem.answer(question)
        return rewards * scales[question.problems], slopes * scales[question.problems, None]

    request = problem.with_function(40, estimator=NAME, samples=2)
    plain, mixed = (from_function(request, each)["gradient"] for each in (problem.answer, scaled))
    np.testing.assert_allclose(mixed / scales[:, None], plain, atol=1e-9)


@pytest.mark.parametrize("samples", [16, 64, 128, 256])
def test_the_interval_allows_for_a_misleading_slope_that_no_flip_has_met(samples):
    """The first of 20 bits is worth 1 more than its slope says. It is due 0.2 to 3.2 flips."""
    worth = np.full(20, 0.4)

    def answer(question):
        points = question.points
        return points @ worth + points[:, 0], np.broadcast_to(worth, points.shape)

    request = {"logits": np.zeros((300, 20)), "distribution": "bernoulli", "batched": True}
    request |= {"estimator": NAME, "samples": samples, "reward": {"differentiable": True}}
    reply = from_function(request | {"seed": 0}, answer)
    errors = np.abs(reply["gradient"][:, 0] - 1.4 / 4)
    assert (errors <= reply["diagnostics"]["interval"][:, 0]).mean() > 0.92


def test_the_interval_is_not_far_wider_than_that_of_rloo():
    """There are about as many flips as bits, so many entries have met none."""
    case, widths = Case("quad50", "flat"), []
    for name in (NAME, "rloo"):
        ((_, reply),) = case.run(8, 1, estimator=name, samples=256, diagnostics="full")
        widths.append(np.median(reply["diagnostics"]["interval"]))
    assert widths[0] < 3 * widths[1]


@pytest.mark.parametrize("samples", [3, 7, 11])
@pytest.mark.parametrize("name", ["bits", "ragged"])
def test_a_budget_that_is_no_multiple_of_four_has_no_bias(name, samples):
    problem = replace(problem_named(name), bend=3.0)
    reply = from_function(
        problem.with_function(3000, estimator=NAME, samples=samples), problem.answer
    )
    assert_unbiased(reply["gradient"], problem.gradient)
    assert_unbiased(reply["expected_reward"], problem.value)
