"""The surrogate's exact gradient, plus a correction from rewards that it was not fitted to.

The correction's mean is the gradient of f − h whatever h is, so a poor surrogate costs variance
and never bias. `WeightedSample` has the formula.
"""

import math
from collections.abc import Hashable
from functools import lru_cache, partial

import msgspec
import torch
from torch import Tensor

from gradmill_engine.diagnostics.observations import ENOUGH_DISTINCT
from gradmill_engine.distributions import Choices, Mixed, Subset
from gradmill_engine.estimators.auto import compound, history
from gradmill_engine.estimators.auto.from_study import stored_past
from gradmill_engine.estimators.auto.race import continue_race, race, raced_in
from gradmill_engine.estimators.auto.recipes import Recipe
from gradmill_engine.estimators.auto.tilted import continue_tilted, tilted
from gradmill_engine.estimators.auto.weighted_sample import WeightedSample, as_rows, summarise
from gradmill_engine.estimators.parts.rows import draw_groups
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Pooling, Rows, Summary
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import MeanOfSummaries
from gradmill_engine.surrogates.fit import fit_surrogate
from gradmill_protocol.catalog.auto_costs import fitted_layout
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import Plan

# Once the past cuts the squared error by more than this, the rest of the gain is taken as fewer
# evaluations, down to half of the budget.
_GAIN_KEPT_AS_PRECISION = 2.5
# A race that leaves less probability than this to chance has errors that float32 would add to.
_NEARLY_ENUMERATED = 0.02
# Each row is predicted from the others, and an error bar needs a few such errors.
_LEAST_ROWS = 4


@lru_cache
def build_estimator(recipe: Recipe) -> Estimator:
    is_compound = recipe.draws == "plain" or recipe.surrogate == "linear"
    return Estimator(
        partial(_ask, recipe),
        partial(_tell, recipe),
        partial(_plan, recipe),
        history.LEARNER if recipe.remembers else None,
        label=recipe.label,
        recipe={"method": "compound" if is_compound else "surrogate"} | msgspec.to_builtins(recipe),
        pooling=Pooling(
            extend=partial(_extend, recipe),
            subset=partial(_subset, recipe),
            refit=partial(_refit, recipe),
            independent=recipe.draws != "race",
            least_rows=_LEAST_ROWS,
            anchors=_on_the_mode if recipe.draws == "tilted" else None,
        ),
        takes_bytes=not is_compound,
        look_up=partial(history.look_up, recipe.past_rows) if recipe.remembers else None,
        variant=partial(_variant, recipe),
    )


def _variant(recipe: Recipe, context: Context, rows: Rows | None) -> Hashable:
    if rows is None:
        return _rows_worth_spending(recipe, context)
    return dtype_of_fits(recipe, WeightedSample.of(rows))


def _refit(earlier: Recipe, chosen: Estimator) -> Estimator:
    recipe = msgspec.convert(chosen.recipe, Recipe) if chosen.pooling else earlier
    return build_estimator(msgspec.structs.replace(recipe, draws=earlier.draws, replicates=1))


def _plan(recipe: Recipe, estimate: Estimate) -> Plan:
    layout = estimate.policy.layout
    size = recipe.size(fitted_layout(layout) or layout, estimate.samples)
    elements = size.elements(recipe.draws == "race")
    if layout.family.is_choice:
        return recipe.plan(size.rows, elements, 0)
    return recipe.plan(size.rows, elements + size.rows * layout.row_size, layout.working_size)


# Nothing here is differentiated, and without that bookkeeping a small request is a tenth quicker.
@torch.inference_mode()
def _ask(recipe: Recipe, context: Context, noise: Noise) -> Rows:
    assert context.replicates == 1
    if recipe.draws == "plain":
        return draw_groups(context, noise)
    count = _rows_worth_spending(recipe, context)
    if recipe.draws == "race":
        draws = race(raced_in(context), noise, count)
    else:
        draws = tilted(context.choices, noise, count)
    return as_rows(draws, distinct=recipe.draws == "race", replicates=recipe.replicates)


def _rows_worth_spending(recipe: Recipe, context: Context) -> int:
    if not recipe.remembers:
        return context.plan.rows
    # A chunk's problems share one count. Each gain is noisy, so their mean decides, unless some
    # problem is far behind: a new one gets the whole budget.
    gains = context.remembered["gains"]
    gain = math.exp(float(torch.minimum(gains.mean(), 2 * gains.min())))
    share = min(max(_GAIN_KEPT_AS_PRECISION / gain, 0.5), 1.0)
    # An error bar needs enough distinct rows, and independent draws may repeat.
    least = ENOUGH_DISTINCT + 2 * (recipe.draws == "tilted")
    return min(max(least, math.ceil(context.plan.rows * share)), context.plan.rows)


@torch.inference_mode()
def _tell(recipe: Recipe, context: Context, rows: Rows, feedback: Feedback) -> Findings:
    distribution, draws, rewards = context.distribution, WeightedSample.of(rows), feedback.rewards
    is_race = recipe.draws == "race"
    if rows.live is not None:
        rewards = torch.where(rows.live, rewards, rewards[:, :1])
    memory = history.recall(context) if recipe.remembers else None
    past = memory if memory and memory.known.numel() else None
    past = stored_past(context) if recipe.from_study else past
    policy, samples = compound.as_choices(distribution, draws.samples)
    priors = recipe.priors(policy.layout, rewards.shape[1])
    omitted = draws.omitted_among(recipe.fitted_rows)
    fit = fit_surrogate(
        policy, samples, rewards, omitted, priors, past, dtype_of_fits(recipe, draws)
    )
    # A deterministic study's rewards are as sure as those of the draws.
    certain = recipe.from_study and context.deterministic
    summary = summarise(
        draws,
        rewards,
        fit,
        independent=not is_race,
        # One broad prior fits too loosely for rows to predict each other.
        paired=sum(map(len, priors)) > 1,
        remembered=past is not None and not certain,
        also_seen=past.rewards if past and certain else None,
    )
    if isinstance(distribution, Subset):
        compound.adapt_to_subset(summary, distribution, policy, draws, fit)
    elif isinstance(distribution, Mixed):
        compound.adapt_to_mixed(summary, distribution, draws.samples, fit)
    if is_race:
        enumerate_where_complete(summary, raced_in(context), draws, rewards)
    elif recipe.draws == "plain":
        # Plain draws are as likely to miss a rare outcome as RLOO's, and get the same allowance.
        summary.allowance = None
    lessons = history.lessons(context, memory, draws, rewards, fit) if memory else {}
    return Findings(summary if recipe.replicates == 1 else MeanOfSummaries(summary), lessons)


def dtype_of_fits(recipe: Recipe, draws: WeightedSample) -> torch.dtype:
    is_race = recipe.draws == "race"
    precise = is_race and bool(draws.sampled_weight.sum(1).min() < _NEARLY_ENUMERATED)
    return torch.float64 if precise else torch.float32


def enumerate_where_complete(
    summary: Summary, policy: Choices | Subset, draws: WeightedSample, rewards: Tensor
) -> None:
    """A race that has run out of outcomes is an enumeration, which needs no surrogate."""
    if not bool(draws.effective_draws.isinf().any()):
        return
    if isinstance(policy, Subset):
        outcomes = policy.count
    else:
        outcomes = policy.categorical.allowed.sum(2).double().prod(1)
    summary.exact = exact = draws.effective_draws.isinf() & (outcomes <= rewards.shape[1])
    centred = draws.exact_mass * (rewards - rewards[:, :1])
    enumerated = policy.weighted_score(policy.as_samples(draws.samples), centred)
    summary.gradient[exact] = enumerated[exact]
    if summary.expected_reward is not None:
        summary.expected_reward[exact] = (rewards[:, 0] + centred.sum(1))[exact]


def _extend(recipe: Recipe, context: Context, noise: Noise, earlier: Rows) -> Rows:
    draws, total = WeightedSample.of(earlier), context.samples
    if recipe.draws == "race":
        return as_rows(continue_race(raced_in(context), noise, draws, total), distinct=True)
    if recipe.draws == "tilted":
        return as_rows(continue_tilted(context.choices, noise, draws, total), distinct=False)
    later = context.distribution.sample(noise, total - draws.samples.shape[1])
    return Rows(torch.cat([draws.samples, later], 1), 1 / total)


def _subset(recipe: Recipe, context: Context, rows: Rows, places: Tensor) -> Rows:
    """Reweight the rows at `places`, so that they account for the mass of the dropped rows too."""
    draws = WeightedSample.of(rows)
    exact, sampled, omitted = (each.gather(1, places) for each in draws[1:4])
    share = (sampled > 0).sum(1).double() / (draws.sampled_weight > 0).sum(1)
    share = torch.where(share > 0, share, 1.0)
    sampled /= share[:, None]
    if recipe.draws == "race":
        # A lost outcome's own probability is left to the surrogate.
        omitted, variance = torch.zeros_like(omitted), sampled * (exact + sampled)
    else:
        exact *= (draws.exact_mass.sum(1) / exact.sum(1)).nan_to_num_(0, 0)[:, None]
        variance = (exact + sampled).square()
    omitted[:, -1] += omitted.sum(1) == 0
    omitted /= omitted.sum(1, keepdim=True)
    samples = draws.samples.take_along_dim(places[..., None], 1)
    left = WeightedSample(samples, exact, sampled, omitted, variance, draws.effective_draws * share)
    return as_rows(left, distinct=recipe.draws == "race", replicates=recipe.replicates)


def _on_the_mode(rows: Rows) -> Tensor:
    """[B, N]: which of the tilted rows were set there. A mode that weighs no more than two other
    rows is not marked, since the interval allows for missing that much."""
    draws = WeightedSample.of(rows)
    heavy = draws.exact_mass.sum(1, keepdim=True) > 2 * draws.sampled_weight.amax(1, keepdim=True)
    return heavy & (draws.exact_mass > 0)
