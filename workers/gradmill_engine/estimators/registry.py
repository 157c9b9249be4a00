"""The estimator behind each name in the catalog, and which of them `auto` picks."""

from dataclasses import replace
from functools import partial

import msgspec

from gradmill_engine.estimators import (
    antithetic,
    corrected_reinmax,
    exact,
    gradient_controls,
    neighbours,
    pathwise,
    relaxed,
    scores,
    surrogate_controls,
    swaps,
    without_replacement,
)
from gradmill_engine.estimators.auto.estimator import build_estimator
from gradmill_engine.estimators.auto.recipes import Recipe, choose_recipe, gradients_pay
from gradmill_engine.estimators.credit import estimator as credit
from gradmill_engine.interface import (
    Context,
    Estimator,
    Family,
    Feedback,
    Findings,
    Rows,
    plan_from_catalog,
)
from gradmill_protocol.catalog.auto_costs import gradient_estimator
from gradmill_protocol.work import plans
from gradmill_protocol.work.estimates import Estimate, Tables


def choose_estimator(estimate: Estimate, recipe: plans.Recipe | None = None) -> Estimator:
    """With the `recipe` of an earlier choice, the same estimator again."""
    if recipe is not None:
        return _follow(recipe, estimate)
    registered = ESTIMATORS[estimate.estimator]
    return registered if isinstance(registered, Estimator) else registered(estimate)


def _choose_auto(estimate: Estimate) -> Estimator:
    # Terms cannot improve on an exact answer, nor on one from the reward's own gradients.
    if isinstance(estimate.reward, Tables) or exact.covers_support(estimate):
        return _FOR_AUTO["exact"]
    if (name := gradient_estimator(estimate)) and gradients_pay(estimate):
        return _FOR_AUTO[name]
    if by_terms := credit.choose(estimate):
        return by_terms
    if recipe := choose_recipe(estimate):
        return build_estimator(recipe)
    # From 4 samples on, RLOO's shared baseline is worth as much as antithetic pairs.
    is_pair = estimate.policy.layout.family.is_bit and estimate.samples == 2
    return _FOR_AUTO["disarm" if is_pair else "rloo"]


def _follow(stored: plans.Recipe, estimate: Estimate) -> Estimator:
    if stored["method"] == "terms":
        return credit.follow(stored, estimate)
    # A tell may give failed rows a reward. No gradient shows that jump, but the values do.
    if stored["method"] == "pathwise" and not isinstance(estimate.reward.on_missing, str):
        return replace(_FOR_AUTO["rloo"], ask=pathwise.ask, tell=_rloo_at_points)
    if "surrogate" in stored:
        return build_estimator(msgspec.convert(stored, Recipe))
    return _FOR_AUTO[str(stored["method"])]


def _rloo_at_points(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    return scores.tell_rloo(context, replace(rows, samples=rows.points), feedback)


def _for_auto(name: str) -> Estimator:
    estimator = ESTIMATORS[name]
    assert isinstance(estimator, Estimator)
    plan = estimator.plan
    plan = partial(plan, name=name) if plan is plan_from_catalog else plan
    return replace(estimator, plan=plan, reported_as=name, label=name, recipe={"method": name})


ESTIMATORS: Family = {
    "auto": _choose_auto,
    "corrected_reinmax": corrected_reinmax.ESTIMATOR,
    "exact": exact.ESTIMATOR,
    "pathwise": pathwise.ESTIMATOR,
    **antithetic.ESTIMATORS,
    **gradient_controls.ESTIMATORS,
    **neighbours.ESTIMATORS,
    **relaxed.ESTIMATORS,
    **scores.ESTIMATORS,
    **surrogate_controls.ESTIMATORS,
    **swaps.ESTIMATORS,
    **without_replacement.ESTIMATORS,
}
_FOR_AUTO = {n: _for_auto(n) for n in ("exact", "rloo", "disarm", "corrected_reinmax", "pathwise")}
