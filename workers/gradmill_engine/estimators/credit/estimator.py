"""The gradient of each term, estimated as `auto` would, and kept only for the term's own scope.

    g_d = Σ_t w_dt (∇_d E[h_t] + Σ_i weight_i e_it score_d(x_i))

h_t is term t's surrogate, and e_it its error at row i when fitted without that row. With every
w_dt at 1, this is unbiased whatever the scopes are. Where d does not move t, the pair's part has
mean 0, so leaving it out only removes noise. What is left out also checks the scopes.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from gradmill_engine.backend.devices import to_device
from gradmill_engine.estimators.auto import estimator as of_the_sum
from gradmill_engine.estimators.auto.recipes import Recipe, choose_recipe
from gradmill_engine.estimators.auto.weighted_sample import MOST_DEGREES, WeightedSample
from gradmill_engine.estimators.credit.fits import fit_columns
from gradmill_engine.estimators.credit.learning import Learned, learner
from gradmill_engine.estimators.credit.scopes import Declared, Scopes
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, LeftOut, Rows, Summary
from gradmill_engine.reductions import MeanOfSummaries
from gradmill_protocol.catalog import auto_costs, credit_costs
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work import plans
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import Plan
from gradmill_protocol.work.terms import units_of

# Terms cancel where the sum varies less than what a unit is credited with. The sum takes over as
# the ratio of their variances falls from the first of these to the second.
_CANCELLING = (0.8, 0.5)
# In a race, a surrogate of the sum has less error than those of terms this wide.
_WIDE = 0.5
# Rows that agree on a scope contradict it if its term differs by this share of its largest value.
_ROUNDING = 1e-6
_COMPARED_ROWS = 256
_NO_SHARE = 1e-12


def choose(estimate: Estimate) -> Estimator | None:
    """None where every unit would be credited with every term."""
    layout, terms = estimate.policy.layout, estimate.reward.terms
    if terms is None or estimate.samples < 2:
        return None
    # Most asks never need the scopes, and leave it to their tell to work them out.
    declared, units = cache(partial(Scopes.declared, terms, layout)), units_of(layout)[0][-1] + 1
    may_learn = credit_costs.learns(estimate) and bool((terms.sizes < 0).any())
    short = ((terms.sizes >= 0) & (terms.sizes < units)).any()
    if units == 1 or not (may_learn or short or (declared().sizes < units).any()):
        return None
    # A `state` keeps what is learned about the terms, and no rows.
    recipe = choose_recipe(msgspec.structs.replace(estimate, state=None))
    recipe = recipe or Recipe("plain", "constant")
    if recipe.draws == "race" and not may_learn and declared().sizes.mean() > _WIDE * units:
        return None
    most = max(auto_costs.MOST_VALUES // credit_costs.row_size(estimate, terms), 2)
    replicates = max(recipe.replicates, min(-(-estimate.samples // most), estimate.samples // 2))
    if (rows := estimate.samples // replicates) < auto_costs.LEAST_ROWS:
        recipe = Recipe("plain", "constant")
    fitted = recipe.surrogate != "constant" and credit_costs.fitted_rows(estimate, terms, rows)
    fields = {"fitted_rows": fitted} if fitted else {"surrogate": "constant", "fitted_rows": rows}
    recipe = msgspec.structs.replace(recipe, replicates=replicates, **fields)
    return _build(recipe, credit_costs.learns(estimate), declared)


def follow(stored: plans.Recipe, estimate: Estimate) -> Estimator:
    """The estimator that an earlier `choose` returned."""
    assert estimate.reward.terms is not None
    declared = cache(partial(Scopes.declared, estimate.reward.terms, estimate.policy.layout))
    return _build(msgspec.convert(stored, Recipe), bool(stored["learns"]), declared)


def _build(recipe: Recipe, learns: bool, declared: Declared) -> Estimator:
    estimator = of_the_sum.build_estimator(recipe)
    assert estimator.pooling is not None and estimator.recipe is not None
    least_rows = 2 if recipe.draws == "plain" else estimator.pooling.least_rows
    return replace(
        estimator,
        tell=partial(_tell, recipe, learns, declared),
        plan=partial(_plan, recipe),
        learner=learner(declared) if learns else None,
        label=f"{recipe.label}+terms",
        recipe=estimator.recipe | {"method": "terms", "learns": learns},
        pooling=replace(estimator.pooling, least_rows=least_rows),
        takes_bytes=False,
    )


def _plan(recipe: Recipe, estimate: Estimate) -> Plan:
    assert estimate.reward.terms is not None
    rows = estimate.samples // recipe.replicates
    elements = rows * credit_costs.row_size(estimate, estimate.reward.terms)
    if recipe.surrogate != "constant" or recipe.draws == "race":
        elements += of_the_sum.build_estimator(recipe).plan(estimate).elements
    return recipe.plan(rows, elements, estimate.policy.layout.working_size)


class _Errors(NamedTuple):
    """What is still to be corrected after the surrogates' exact gradient [B, logits]. The errors
    are [B, N, units], or [B, N, 1] where all units share them."""

    gradient: Tensor | float
    held_out: Tensor
    residuals: Tensor
    covariance: Tensor | float


@torch.inference_mode()
def _tell(
    recipe: Recipe,
    learns: bool,
    declared: Declared,
    context: Context,
    rows: Rows,
    feedback: Feedback,
) -> Findings:
    assert feedback.terms is not None
    distribution, draws, terms = context.distribution, WeightedSample.of(rows), feedback.terms
    unit_of_variable, of_logit = units_of(distribution.layout)
    unit_of_logit, rewards = to_device(of_logit, terms.device), feedback.rewards[..., None]
    if rows.live is not None:
        terms, rewards = (
            torch.where(rows.live[..., None], each, each[:, :1]) for each in (terms, rewards)
        )
    # Any variable may have caused a row to fail, so the number that it earns belongs to all.
    filled, terms = terms.isnan().flatten(1).any(1), terms.nan_to_num()
    scores = distribution.score(draws.samples).flatten(2)
    learned = Learned(context, declared()) if learns else None
    scopes = learned.scopes if learned else declared()
    values = scopes.add_up(terms)
    deviations = scopes.credit(centred := values - values.mean(1, keepdim=True))

    share = _share_of_the_sum(recipe, draws, deviations, rewards)
    share = share.clamp(min=learned.share_of_the_sum) if learned else share
    share = torch.where(filled[:, None], 1.0, share)
    credited, whole = _errors(recipe, context, draws, values, rewards, scopes, share)
    reduce = partial(_reduce, draws, scores, unit_of_logit, independent=recipe.draws != "race")
    (gradient, variance), (whole_gradient, whole_variance) = reduce(credited), reduce(whole)

    doubted = filled | (scopes.weights is not None)
    if context.deterministic and not context.seeded and scopes.weights is None:
        doubted |= _contradicts(scopes, draws.samples, values, unit_of_variable)
    reach = (rewards - rewards.mean(1, keepdim=True)).abs().amax(1)
    # A term that has not moved yet may move as far as any other has.
    least = torch.minimum(reach, centred.abs().amax((1, 2))[:, None])
    own_reach = deviations.abs().amax(1).clamp(min=least.lerp(reach, share.amax(1, keepdim=True)))
    left_out = (whole.held_out - credited.held_out).abs_()
    left_out = left_out.clamp_(min=(whole.residuals - credited.residuals).abs_())
    null_variance = _null_variance(draws, scores, left_out[..., unit_of_logit], reach)
    shape, count = distribution.logits.shape, rewards.shape[1]
    change = (whole_gradient - gradient).view(shape)
    summary = Summary(
        gradient.view(shape),
        variance.view(shape) if count * recipe.replicates > 2 else None,
        min(count * recipe.replicates - 1, MOST_DEGREES),
        unseen_draws=draws.effective_draws,
        unseen_reward=torch.where(doubted[:, None], reach, own_reach)[:, unit_of_logit].view(shape),
        left_out=LeftOut(change, null_variance.view(shape), whole_variance.view(shape), doubted),
    )
    if recipe.draws == "race":
        of_the_sum.enumerate_where_complete(summary, context.choices, draws, rewards[..., 0])
    lessons = learned.lessons(draws, scores, terms, filled) if learned else {}
    return Findings(summary if recipe.replicates == 1 else MeanOfSummaries(summary), lessons)


def _share_of_the_sum(
    recipe: Recipe, draws: WeightedSample, credited: Tensor, rewards: Tensor
) -> Tensor:
    """[B, N], from 0 to 1: how far each row falls back on the plain sum, because terms cancel.

    A row has no say in its own share, so this adds no bias.
    """
    fitted = min(recipe.fitted_rows, rewards.shape[1])
    if fitted < auto_costs.LEAST_ROWS:
        return torch.zeros_like(draws.omitted)

    def spread_of_the_others(values: Tensor) -> Tensor:
        squares = (values[:, :fitted] - values[:, :fitted].mean(1, keepdim=True)).square().mean(2)
        return squares.sum(1, keepdim=True) - squares * (fitted / (fitted - 1))

    own = spread_of_the_others(credited)
    ratio = spread_of_the_others(rewards) / own
    none, whole = _CANCELLING
    share = ((none - ratio) / (none - whole)).nan_to_num(0.0).clamp(0, 1)
    # Rows that are only scored follow the fitted ones as a whole.
    mean = (share * draws.omitted_among(fitted)).sum(1, keepdim=True)
    return torch.cat([share, mean.expand(-1, rewards.shape[1] - fitted)], 1)


def _errors(
    recipe: Recipe,
    context: Context,
    draws: WeightedSample,
    values: Tensor,
    rewards: Tensor,
    scopes: Scopes,
    share: Tensor,
) -> tuple[_Errors, _Errors]:
    """With each unit's own terms, and with all. Each row takes its `share` from the plain sum."""
    omitted = draws.omitted_among(recipe.fitted_rows)

    def part(values: Tensor, scopes: Scopes, share: Tensor) -> tuple[_Errors, _Errors]:
        weights = omitted * (share[:, : omitted.shape[1]] + _NO_SHARE)
        mean = weights.sum(1, keepdim=True)
        fits = fit_columns(recipe, context.distribution, draws, values, weights / mean, scopes)
        held_out, residuals = fits.held_out * share[..., None], fits.residuals * mean[..., None]
        covariance = fits.covariance * mean.square()
        return (
            _Errors(
                fits.credited * mean, scopes.credit(held_out), scopes.credit(residuals), covariance
            ),
            _Errors(fits.whole * mean, held_out.sum(2, True), residuals.sum(2, True), covariance),
        )

    by_terms = part(values, scopes, 1 - share)
    if not share.any():
        return by_terms
    _, by_sum = part(rewards, Scopes.of_the_sum(scopes.units), share)
    credited, whole = (_Errors(*map(torch.add, each, by_sum)) for each in by_terms)
    return credited, whole


def _reduce(
    draws: WeightedSample, scores: Tensor, unit_of_logit: Tensor, errors: _Errors, independent: bool
) -> tuple[Tensor, Tensor]:
    """The gradient and its variance: [B, logits] each."""
    held_out, residuals = (
        scores * (each if each.shape[2] == 1 else each[..., unit_of_logit]) for each in errors[1:3]
    )
    sampled = (draws.sampled_weight[:, None] @ held_out)[:, 0]
    gradient = errors.gradient + sampled + (draws.exact_mass[:, None] @ residuals)[:, 0]
    variance = (draws.variance_weight[:, None] @ held_out.square_())[:, 0]
    if independent:
        # Independent rows vary about their mean, and a race's about 0.
        drawn = (draws.omitted > 0).sum(1, keepdim=True)
        variance = (variance * drawn - sampled.square()) / (drawn - 1).clamp(min=1)
    # As for the sum, the covariance is too noisy to be trusted to take off more than half.
    growth = (errors.covariance / variance.clamp_(min=0).sum(1, keepdim=True)).nan_to_num_(0, 0, 0)
    return gradient, variance * (1 + growth.clamp_(min=-0.5))


def _null_variance(draws: WeightedSample, scores: Tensor, errors: Tensor, reach: Tensor) -> Tensor:
    """[B, logits]: of what is left out, if the scopes are true.

    Errors and scores are then independent. Their products' own spread is too small where a rare
    large error missed the rows of a rare value, and the product of their spreads is too small
    where it hit one. So this is the larger of the two, and never mere rounding.
    """
    weights, squares, errors = draws.variance_weight[:, None], scores.square(), errors.square()
    chances = (draws.exact_mass + draws.sampled_weight)[:, None]
    apart = (weights @ squares) * (chances @ errors) / chances.sum(2, keepdim=True)
    floor = (chances @ squares)[:, 0] * (100 * _ROUNDING * reach).square()
    return torch.maximum(weights @ (squares * errors), apart)[:, 0] + floor


def _contradicts(
    scopes: Scopes, samples: Tensor, values: Tensor, unit_of_variable: Array
) -> Tensor:
    """[B]: whether two rows agree on a column's scope, and yet differ in its value."""
    samples, values = samples[:, :_COMPARED_ROWS].double(), values[:, :_COMPARED_ROWS]
    # Each value gets a code. Whole numbers add up exactly, so equal scopes get equal keys.
    angles = torch.arange(1, samples.shape[2] + 1, device=samples.device).double()
    codes = (samples * (2 + angles.cos()) + angles).sin_().mul_(2.0**44).round_()
    of_units = codes.new_zeros(*codes.shape[:2], scopes.units)
    of_units.index_add_(2, to_device(unit_of_variable, samples.device), codes)
    keys, order = scopes.sum_over_scopes(of_units).sort(1)
    gaps = values.gather(1, order).diff(dim=1).abs()
    differ = gaps > _ROUNDING * values.abs().amax(1, keepdim=True)
    return (differ & (keys.diff(dim=1) == 0)).flatten(1).any(1)
