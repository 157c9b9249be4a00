"""What one replicate of each estimator costs, so that the API can refuse before it queues."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradmill_protocol.layout import Layout, Policy

Options: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Cost:
    """The price of one replicate of one problem."""

    rows: int
    """Reward evaluations."""
    elements: int
    """About how many numbers it holds in memory. This sizes chunks and counts as work."""
    shared_rows: int = 0
    """Further evaluations, made once for all replicates."""
    least_replicates: int = 1

    @property
    def least_samples(self) -> int:
        return self.shared_rows + self.rows * self.least_replicates

    def replicates(self, samples: int) -> int:
        return (samples - self.shared_rows) // self.rows


def row_size(layout: Layout) -> int:
    """Numbers that drawing and scoring one sample takes. A ranking touches every item."""
    return layout.parameters if layout.distribution == "ranking" else layout.variables


def one_draw(policy: Policy, options: Options) -> Cost:
    return Cost(1, row_size(policy.layout))


def two_or_more_draws(policy: Policy, options: Options) -> Cost:
    return Cost(1, row_size(policy.layout), least_replicates=2)


def antithetic_pair(policy: Policy, options: Options) -> Cost:
    return Cost(2, 2 * policy.layout.parameters)


def every_neighbour(policy: Policy, options: Options) -> Cost:
    rows = 1 + int((policy.allowed_counts() - 1).sum(-1).max())
    return Cost(rows, rows * policy.layout.variables + policy.layout.parameters)
