"""The estimator behind each name in the catalog, and which of them `auto` picks."""

from dataclasses import replace
from functools import partial

import msgspec

from gradmill_engine.estimators import (
    antithetic,
    corrected_reinmax,
    exact,
    neighbours,
    pathwise,
    relaxed,
    scores,
    swaps,
    without_replacement,
)
from gradmill_engine.estimators import gradient_controls as controls
from gradmill_engine.estimators import surrogate_controls as learned
from gradmill_engine.estimators.auto.estimator import build_estimator
from gradmill_engine.estimators.auto.recipes import Recipe, choose_recipe, gradients_pay
from gradmill_engine.estimators.credit import estimator as credit
from gradmill_engine.estimators.parts.rows import draw_corners, draw_groups
from gradmill_engine.interface import Chooser, Estimator, plan_from_catalog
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
        return replace(_FOR_AUTO["rloo"], ask=pathwise.ask, tell=scores.tell_rloo_at_points)
    if "surrogate" in stored:
        return build_estimator(msgspec.convert(stored, Recipe))
    return _FOR_AUTO[str(stored["method"])]


def _for_auto(name: str) -> Estimator:
    estimator = ESTIMATORS[name]
    assert isinstance(estimator, Estimator)
    plan = estimator.plan
    plan = partial(plan, name=name) if plan is plan_from_catalog else plan
    return replace(estimator, plan=plan, reported_as=name, label=name, recipe={"method": name})


ESTIMATORS: dict[str, Estimator | Chooser] = {
    "auto": _choose_auto,
    "exact": exact.ESTIMATOR,
    "reinforce": Estimator(draw_groups, scores.tell_reinforce, learner=scores.MOVING_BASELINE),
    "rloo": Estimator(scores.ask_rloo, scores.tell_rloo, takes_bytes=True),
    "vimco": Estimator(draw_groups, scores.tell_vimco),
    "arm": Estimator(antithetic.ask_arm, antithetic.tell_arm),
    "disarm": Estimator(antithetic.ask_disarm, antithetic.tell_disarm),
    "arms": Estimator(antithetic.ask_arms, antithetic.tell_arms),
    "ugc": Estimator(antithetic.ask_ugc, antithetic.tell_ugc),
    "ar": Estimator(swaps.ask_ar, swaps.tell_ar),
    "ars": Estimator(swaps.ask_ars, swaps.tell_ars),
    "arsm": Estimator(swaps.ask_arsm, swaps.tell_arsm),
    "ram": Estimator(neighbours.ask_ram, neighbours.tell_ram),
    "go": neighbours.choose_go,
    "sum_and_sample": without_replacement.choose_sum_and_sample,
    "unordered_set": without_replacement.choose_unordered_set,
    "pathwise": pathwise.ESTIMATOR,
    "straight_through": Estimator(draw_corners, relaxed.tell_straight_through),
    "reinmax": Estimator(draw_corners, relaxed.tell_reinmax),
    "gumbel_softmax": relaxed.choose_gumbel_softmax,
    "st_gumbel": Estimator(relaxed.ask_st_gumbel, relaxed.tell_st_gumbel),
    "gumbel_rao": Estimator(relaxed.ask_gumbel_rao, relaxed.tell_gumbel_rao),
    "corrected_reinmax": corrected_reinmax.ESTIMATOR,
    "muprop": Estimator(controls.ask_muprop, controls.tell_muprop),
    "double_cv": Estimator(draw_corners, controls.tell_double_cv, learner=controls.ONE_GAIN),
    "rodeo": Estimator(draw_corners, controls.tell_rodeo, learner=controls.BASIS_GAINS),
    "lax": Estimator(learned.ask_lax, learned.tell_lax, learner=learned.NETWORK),
    "relax": Estimator(learned.ask_relax, learned.tell_relax, learner=learned.NETWORK),
    "rebar": Estimator(learned.ask_rebar, learned.tell_rebar, learner=learned.GAIN_AND_TAU),
}
_FOR_AUTO = {n: _for_auto(n) for n in ("exact", "rloo", "disarm", "corrected_reinmax", "pathwise")}
