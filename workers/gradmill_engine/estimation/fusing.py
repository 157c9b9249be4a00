"""Joining small requests of one shape into one batch."""

from collections.abc import Hashable, Sequence

import numpy as np
from msgspec import convert
from msgspec.structs import astuple, replace

from gradmill_engine.estimation.planning import choose
from gradmill_engine.estimation.questions import Question
from gradmill_engine.estimators.auto.recipes import Recipe
from gradmill_protocol.catalog.auto_costs import fitted_layout
from gradmill_protocol.catalog.costs import count_window
from gradmill_protocol.work.estimates import Estimate, ExternalReward, Tables
from gradmill_protocol.work.plans import BLOCK_ELEMENTS, EstimationPlan

# With fewer requests to a block, their own arithmetic outweighs the overhead that they would share.
_LEAST_IN_A_BLOCK = 16


def may_fuse(estimate: Estimate) -> bool:
    """A first look, which is quick whatever the request's size."""
    reward, small = estimate.reward, BLOCK_ELEMENTS // _LEAST_IN_A_BLOCK
    if estimate.precision or estimate.study or estimate.policy.logits.size > small:
        return False
    if type(reward) is not ExternalReward:
        return isinstance(reward, Tables) and estimate.state is None
    return not (reward.seeded or reward.terms or reward.per_example or reward.on_missing == "drop")


def fuse_key(
    estimate: Estimate, plan: EstimationPlan | None = None, question: Question | None = None
) -> tuple[Hashable | None, EstimationPlan | None]:
    """Requests with equal keys may be computed together, and one whose key is None must be alone.
    With the key comes the plan, if it had to be made.

    A tell gives its ask's plan, and the first of its questions.
    """
    if not may_fuse(estimate):
        return None, plan
    policy, reward, layout = estimate.policy, estimate.reward, estimate.policy.layout
    if isinstance(reward, Tables):
        source = reward.separable, *((g.sizes, g.variables.tobytes()) for g in reward.groups)
    else:
        source = astuple(reward)
    estimator, plan = choose(estimate, plan)
    budget, block, recipe = plan.budget, plan.block, dict(plan.recipe or {})
    if _LEAST_IN_A_BLOCK * policy.problems > block.problems or budget.replicates > block.replicates:
        return None, plan
    if estimate.state and estimator.learner and not estimator.look_up:
        return None, plan
    # Some estimators list a window of counts, whose width follows from the logits.
    width = count_window(policy) if layout.family.is_count and not recipe else None
    priors = None
    # `effects` differs for nearly every caller, but all that it does is to select a tell's priors.
    if recipe.pop("effects", None) is not None and question is not None:
        rows = question.memo["weights"].shape[1]
        priors = convert(plan.recipe, Recipe).priors(fitted_layout(layout) or layout, rows)
    key = (
        (layout, policy.temperature, policy.logits.dtype, source),
        (estimate.estimator, tuple(estimate.options.items()), estimator.label, width),
        (tuple(recipe.items()), priors, replace(budget, elements=0)),
        (estimate.samples, estimate.full_diagnostics, estimate.state is None),
        question and tuple(question.memo),
    )
    return key, plan


def fuse(estimates: Sequence[Estimate]) -> Estimate:
    """One batch that holds the problems of all, which have the same `fuse_key`."""
    first, reward = estimates[0], estimates[0].reward
    if isinstance(reward, Tables):
        every = (each.reward.groups for each in estimates if isinstance(each.reward, Tables))
        groups = [
            replace(alike[0], tables=np.concatenate([group.tables for group in alike]))
            for alike in zip(*every, strict=True)
        ]
        reward = replace(reward, groups=groups)
    logits = np.concatenate([estimate.policy.logits for estimate in estimates])
    return replace(first, policy=replace(first.policy, logits=logits), reward=reward, batched=True)
