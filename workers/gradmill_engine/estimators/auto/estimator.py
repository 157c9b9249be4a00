"""The surrogate's exact gradient, plus a correction from rewards that it was not fitted to.

The correction's mean is the gradient of f − h whatever h is, so a poor surrogate costs variance
and never bias. `draws.Draws` has the formula.
"""

import math
from functools import partial

import torch
from torch import Tensor

from gradmill_engine.diagnostics.observations import ENOUGH_DISTINCT
from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.estimators.auto import error_bars, history
from gradmill_engine.estimators.auto.draws import Draws, race, reward_weights, tilted
from gradmill_engine.estimators.auto.recipe import Recipe
from gradmill_engine.interface import (
    Answers,
    Context,
    Estimator,
    Findings,
    Plan,
    Rows,
    Summary,
    Tensors,
)
from gradmill_engine.randomness.noise import Noise
from gradmill_engine.surrogates.feature_fit import fit_features
from gradmill_engine.surrogates.kernel_fit import fit_kernel, fit_kernel_with_past
from gradmill_engine.surrogates.ridge import Fit, fit_constant
from gradmill_protocol.work.estimates import Estimate

# Once the past cuts the squared error by more than this, the rest of the gain is taken as fewer
# evaluations, down to half of the budget.
_GAIN_KEPT_AS_PRECISION = 2.5


def build_estimator(recipe: Recipe) -> Estimator:
    learner = history.LEARNER if recipe.past_rows else None
    steps = partial(_ask, recipe), partial(_tell, recipe), partial(_plan, recipe)
    return Estimator(*steps, learner, label=recipe.label)


def _plan(recipe: Recipe, estimate: Estimate) -> Plan:
    layout, rows = estimate.policy.layout, estimate.samples
    elements = rows * (layout.variables + recipe.singles + recipe.pairs) + recipe.singles**2
    if recipe.surrogate == "kernel":
        elements += (rows + recipe.past_rows) ** 2 * (1 + layout.variables // 64)
    if recipe.draws == "race" and layout.variables > 1:
        elements += rows * layout.categories
    return Plan(1, rows, elements, divisible=False)


def _ask(recipe: Recipe, context: Context, noise: Noise) -> Rows:
    distribution: Categorical | Bernoulli = context.distribution
    draw = race if recipe.draws == "race" else tilted
    rows = _rows_worth_spending(recipe, context) if recipe.past_rows else context.samples
    draws = draw(distribution.as_categorical(), noise, rows)
    memo = draws._asdict()
    samples, weights = distribution.from_indices(memo.pop("samples")), reward_weights(draws)
    if recipe.draws == "tilted":
        return Rows(samples, weights, memo=memo)
    complete = (draws.others == 0).all(1, keepdim=True)
    live = ~complete | (draws.own > 0)
    return Rows(samples, torch.where(complete, draws.own, weights), live=live, memo=memo)


def _rows_worth_spending(recipe: Recipe, context: Context) -> int:
    gain = math.exp(float(history.recall(context, 0).gains.min()))
    share = min(max(_GAIN_KEPT_AS_PRECISION / gain, 0.5), 1.0)
    # An error bar needs enough distinct rows, and independent draws may repeat.
    least = ENOUGH_DISTINCT + 2 * (recipe.draws == "tilted")
    return min(max(least, math.ceil(context.samples * share)), context.samples)


def _tell(recipe: Recipe, context: Context, rows: Rows, answers: Answers) -> Findings:
    distribution: Categorical | Bernoulli = context.distribution
    policy = distribution.as_categorical()
    assert rows.samples is not None
    draws = Draws(rows.samples.long(), **rows.memo)
    rewards = answers.rewards
    if rows.live is not None:
        rewards = torch.where(rows.live, rewards, rewards[:, :1])
    past = history.recall(context, recipe.past_rows) if recipe.past_rows else None
    fit, lessons = _fit(recipe, context, draws, rewards, past)

    # A race that has run out of outcomes is an enumeration, which needs no surrogate.
    exact = draws.effort.isinf() & (policy.allowed.sum(2).double().prod(1) <= rewards.shape[1])
    residuals = torch.where(exact[:, None], rewards - rewards[:, :1], fit.residuals)
    corrections = draws.others * fit.held_out
    gradient = policy.weighted_score(draws.samples, draws.own * residuals + corrections)
    variance = error_bars.variance_of_rows(policy, draws, fit)
    degrees = rewards.shape[1] - 1
    if recipe.draws == "tilted":
        # Independent terms vary about their mean, which is the correction itself.
        variance = (variance * (degrees + 1) - gradient.square()).clamp_(min=0) / degrees
    # That sum is noisy and may be negative, so it is not trusted to take off more than half.
    variance = torch.maximum(
        variance + error_bars.covariance_of_pairs(policy, draws, fit), variance / 2
    )
    reach = error_bars.large_error(draws, fit)[:, None, None].expand_as(gradient)
    if fit.slopes is not None:
        gradient += policy.through_softmax(fit.slopes * ~exact[:, None, None])
        reach = torch.maximum(reach, error_bars.unknown_effect(policy, draws, rewards, past))
    summary = Summary(
        distribution.from_categorical(gradient),
        distribution.from_categorical(variance),
        min(degrees, error_bars.MOST_DEGREES),
        exact=exact,
        unseen_draws=draws.effort,
        unseen_reward=distribution.from_categorical(reach),
    )
    return Findings(summary, lessons)


def _fit(
    recipe: Recipe, context: Context, draws: Draws, rewards: Tensor, past: history.Past | None
) -> tuple[Fit, Tensors]:
    policy = context.distribution.as_categorical()
    # Measured from one of them, equal rewards give a gradient of exactly 0.
    reference = rewards[:, :1]
    relative = rewards - reference
    if recipe.surrogate == "constant":
        return fit_constant(relative, draws.omitted), {}
    if recipe.surrogate == "features":
        return fit_features(policy, draws, relative, recipe.singles, recipe.pairs), {}
    if past is None:
        return fit_kernel(policy, draws, relative), {}
    review = None
    if past.known.numel():
        shifted = past._replace(rewards=past.rewards - reference)
        fit, review = fit_kernel_with_past(policy, draws, relative, shifted)
    else:
        fit = fit_kernel(policy, draws, relative)
    return fit, history.lessons(context, past, draws.samples, rewards, review)
