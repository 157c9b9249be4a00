"""How much one problem of an estimate computes. Limits and prices both start from this count."""

import math
from dataclasses import dataclass
from typing import Literal

from gradmill_protocol.catalog.costs import Options
from gradmill_protocol.catalog.estimators import EstimatorSpec
from gradmill_protocol.work.estimates import BlackBox, ExternalReward, Tables
from gradmill_protocol.work.layout import Policy

_SECONDS_PER_ENUMERATED_VALUE = 30e-9


@dataclass(frozen=True, slots=True)
class Workload:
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
    shared_seconds: float = 0.0
    """As in `Cost`."""

    @property
    def elements(self) -> int:
        return self.row_elements + self.table_elements


def workload_of(
    spec: EstimatorSpec,
    options: Options,
    policy: Policy,
    reward: Tables | ExternalReward,
    samples: int,
) -> Workload:
    layout = policy.layout
    if answers_in_closed_form(spec.name, reward):
        entries = row_cost(reward, with_gradients=True)
        return Workload("closed_form", 0, 0, entries, entries)
    reads = row_cost(reward, layout.distribution in spec.needs_gradients)
    if samples >= (support := enumerable_support(spec, policy, reward)):
        rows, variables = int(support), layout.variables
        seconds = rows * layout.row_size * _SECONDS_PER_ENUMERATED_VALUE
        return Workload("enumeration", rows, rows * variables, rows * reads, variables, seconds)
    cost = spec.cost(policy, options)
    elements = cost.work(samples)
    held = elements if spec.without_replacement else cost.elements
    seconds = elements * cost.nanoseconds * 1e-9
    return Workload(
        "sampling", samples, elements, samples * reads, held, seconds, cost.shared_seconds
    )


def enumerable_support(
    spec: EstimatorSpec, policy: Policy, reward: Tables | ExternalReward
) -> float:
    """The budget from which this estimator lists every outcome; infinite if it never does."""
    return policy.largest_support() if spec.enumerates and reward.deterministic else math.inf


def answers_in_closed_form(estimator: str, reward: Tables | ExternalReward) -> bool:
    return isinstance(reward, Tables) and estimator in ("auto", "exact")


def row_cost(reward: Tables | ExternalReward, with_gradients: bool) -> int:
    """Numbers read to evaluate one row. A point touches every entry of a table."""
    if isinstance(reward, BlackBox):
        reward = reward.tables
    if not isinstance(reward, Tables):
        return 0
    if with_gradients:
        return sum(group.tables[0].size for group in reward.groups)
    return 0 if reward.separable else sum(group.variables.size for group in reward.groups)
