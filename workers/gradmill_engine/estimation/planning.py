"""What is decided for a request before its first draw, and with `precision` before each round."""

import math

from msgspec.structs import replace

from gradmill_engine.estimation.schedule import choose_block
from gradmill_engine.estimators.auto.from_study import NO_DRAWS, without_draws
from gradmill_engine.estimators.registry import choose_estimator
from gradmill_engine.interface import Estimator
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.catalog.seeds import as_groups, choose_seed_groups
from gradmill_protocol.catalog.workload import answers_in_closed_form
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import EstimationPlan, Round

# With fewer rows or replicates than these, an error bar is too unsure to stop on.
_FIRST_ROWS = 32
_FIRST_REPLICATES = 8
# Small rounds overshoot little, but each costs a round trip. A large one may overshoot badly,
# since `auto`'s error can collapse once its surrogate has enough rows.
_LEAST_GROWTH = 1.2
_MOST_GROWTH = 2.0


def choose(estimate: Estimate, plan: EstimationPlan | None) -> tuple[Estimator, EstimationPlan]:
    """Given an earlier `plan`, the estimator that was chosen with it."""
    if not estimate.samples:
        return without_draws(choose_estimator(estimate, NO_DRAWS.recipe)), NO_DRAWS
    reward, seeds = estimate.reward, None
    in_rounds = estimate.precision and not answers_in_closed_form(estimate.estimator, reward)
    sized = _first_round(estimate, plan) if in_rounds else estimate
    if reward.seeded:
        sized = as_groups(estimate, seeds := (plan and plan.seeds) or choose_seed_groups(estimate))
    estimator = choose_estimator(sized, plan.recipe if plan else None)
    if plan is None:
        budget = estimator.plan(sized)
        # Terms are held for each row of a chunk, whichever estimator draws it.
        held = budget.rows * reward.terms.count if reward.terms else 0
        with_terms = replace(budget, elements=max(budget.elements, held))
        block = choose_block(with_terms, estimate.policy.layout.working_size)
        first_samples = sized.samples if in_rounds else None
        plan = EstimationPlan(estimator.recipe, budget, block, first_samples, seeds)
    return estimator, plan


def _first_round(estimate: Estimate, plan: EstimationPlan | None) -> Estimate:
    """The request, with `samples` cut to those of its first round."""
    if plan and plan.first_round:
        return replace(estimate, samples=plan.first_round)
    cost = CATALOG[estimate.estimator].cost(estimate.policy, estimate.options)
    replicates = max(_FIRST_REPLICATES, 2 * cost.least_replicates)
    wanted = max(_FIRST_ROWS, cost.shared_rows + cost.rows * replicates)
    return replace(estimate, samples=min(wanted, estimate.samples))


def growth(reached: float, target: float) -> float:
    """Plain sampling would need the square of the shortfall, and a surrogate far less."""
    shortfall = _MOST_GROWTH if math.isnan(reached) else reached / target
    # On a ladder of sizes, many problems of a batch get the same round, and share its work.
    rungs = round(math.log(min(max(shortfall, _LEAST_GROWTH), _MOST_GROWTH), _LEAST_GROWTH))
    return float(_LEAST_GROWTH**rungs)


def next_round(estimate: Estimate, last: Round, factor: float) -> Round | None:
    """None when `samples` allows no more."""
    estimator, budget = estimator_of(estimate, last), last.budget
    # A job that resumes plans its rounds again, so a change here would lose its stored answers.
    total = min(math.ceil(last.spent * factor), estimate.samples)
    if estimator.enumerates or total == last.spent:
        return None
    sized = replace(estimate, samples=total)
    if (whole := choose_estimator(sized)).enumerates:
        return Round(whole.recipe, whole.plan(sized), total, total, 0)
    if estimator.pooling:
        estimator = estimator.pooling.refit(whole)
        return Round(estimator.recipe, estimator.plan(sized), total, total, 0)
    if budget.divisible:
        replicates = (total - budget.shared_rows) // budget.rows
        if replicates == budget.replicates:
            return None
        grown = replace(budget, replicates=replicates)
        return Round(last.recipe, grown, total, total, budget.replicates)
    # This round makes an estimate of its own, which is worth little unless it is the largest yet.
    # So it takes all that is left, unless that leaves room for a round of over twice its size.
    left = estimate.samples - last.spent
    sized = replace(estimate, samples=last.spent if left > 3 * last.spent else left)
    if sized.samples == left and (whole := choose_estimator(estimate)).enumerates:
        return Round(whole.recipe, whole.plan(estimate), estimate.samples, estimate.samples, 0)
    if sized.samples < last.samples:
        return None
    estimator = choose_estimator(sized)
    spent = last.spent + sized.samples
    return Round(estimator.recipe, estimator.plan(sized), sized.samples, spent, 0)


def estimator_of(estimate: Estimate, plan: Round) -> Estimator:
    return choose_estimator(replace(estimate, samples=plan.samples), plan.recipe)
