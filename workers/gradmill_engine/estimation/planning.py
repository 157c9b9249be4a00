"""All that is decided for a request before its first draw."""

from msgspec.structs import replace

from gradmill_engine.estimation.round_sizes import first_round
from gradmill_engine.estimation.schedule import choose_block
from gradmill_engine.estimators.auto.from_study import NO_DRAWS, without_draws
from gradmill_engine.estimators.registry import choose_estimator
from gradmill_engine.interface import Estimator
from gradmill_protocol.catalog.seeds import as_groups, choose_seed_groups
from gradmill_protocol.catalog.workload import answers_in_closed_form
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import EstimationPlan


def plan_of(estimate: Estimate) -> EstimationPlan:
    return choose(estimate, None)[1]


def choose(estimate: Estimate, plan: EstimationPlan | None) -> tuple[Estimator, EstimationPlan]:
    """Given an earlier `plan`, the estimator that was chosen with it."""
    if not estimate.samples:
        return without_draws(choose_estimator(estimate, NO_DRAWS.recipe)), NO_DRAWS
    reward, seeds = estimate.reward, None
    in_rounds = estimate.precision and not answers_in_closed_form(estimate.estimator, reward)
    sized = first_round(estimate, plan) if in_rounds else estimate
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
