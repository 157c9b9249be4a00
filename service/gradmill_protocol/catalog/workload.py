"""How much one problem of an estimate computes. Limits and prices both start from this count."""

import math
from typing import Literal, NamedTuple

from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.work.estimates import AnyReward, Estimate

_SECONDS_PER_ENUMERATED_VALUE = 30e-9


class Workload(NamedTuple):
    method: Literal["closed_form", "enumeration", "sampling"]
    rows: int
    """Reward evaluations."""
    row_elements: int
    """Numbers computed to choose and score the rows."""
    table_elements: int
    """Numbers read from the reward's tables."""
    replicate_elements: int
    """Numbers held at once by the smallest piece that the work can be cut into."""
    seconds: float = 0.0
    """Of one CPU core, for `row_elements`."""

    @property
    def elements(self) -> int:
        return self.row_elements + self.table_elements


def workload_of(estimate: Estimate) -> Workload:
    spec, reward, layout = CATALOG[estimate.estimator], estimate.reward, estimate.policy.layout
    if answers_in_closed_form(spec.name, reward):
        entries = row_cost(reward, with_gradients=True)
        return Workload("closed_form", 0, 0, entries, entries)
    reads = row_cost(reward, sends_points(estimate))
    if (samples := estimate.samples) >= (support := enumerable_support(estimate)):
        rows, variables = int(support), layout.variables
        seconds = rows * layout.row_size * _SECONDS_PER_ENUMERATED_VALUE
        return Workload("enumeration", rows, rows * variables, rows * reads, variables, seconds)
    cost = spec.cost(estimate.policy, estimate.options)
    elements = cost.work(samples)
    held = elements if spec.without_replacement else cost.elements
    seconds = elements * cost.nanoseconds * 1e-9
    return Workload("sampling", samples, elements, samples * reads, held, seconds)


def enumerable_support(estimate: Estimate) -> float:
    """The budget from which its estimator lists every outcome; infinite if it never does."""
    enumerates = CATALOG[estimate.estimator].enumerates and estimate.reward.deterministic
    return estimate.policy.largest_support if enumerates else math.inf


def sends_points(estimate: Estimate) -> bool:
    return estimate.policy.layout.distribution in CATALOG[estimate.estimator].needs_gradients


def answers_in_closed_form(estimator: str, reward: AnyReward) -> bool:
    return reward.is_table and estimator in ("auto", "exact")


def row_cost(reward: AnyReward, with_gradients: bool) -> int:
    """Numbers read to evaluate one row. A point touches every entry of a table."""
    if (tables := reward.tables) is None:
        return 0
    if with_gradients:
        return sum(group.tables[0].size for group in tables.groups)
    return 0 if tables.separable else sum(group.variables.size for group in tables.groups)
