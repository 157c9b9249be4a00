"""What one replicate of each estimator costs, so that the API can refuse before it queues."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradmill_protocol.wire.errors import LimitExceeded
from gradmill_protocol.work.layout import Policy

Options: TypeAlias = Mapping[str, Any]

# Sizes of the engine's quadrature rules and surrogate, which count towards an estimator's cost.
GAMMA_NODES = 48
SET_NODES = 128
HIDDEN_UNITS = 16
# With `per_example`, an estimate is made again for each of this many groups of examples.
MINIBATCH_GROUPS = 12
# A search over joint outcomes takes the variables one by one, and cannot be interrupted.
MOST_SEARCHED_VARIABLES = 2**12
# A window of counts leaves out a mass of at most e^-41 at each end.
_WINDOW_DEPTH = 41.0

# Nanoseconds of one CPU core for each element. A plain draw of a category is one comparison; most
# other estimators take logarithms, and a search also sorts.
_PLAIN_NS, _USUAL_NS, _SLOW_NS = 6.0, 25.0, 70.0


class Cost(NamedTuple):
    """The price of one replicate of one problem."""

    rows: int
    """Reward evaluations."""
    elements: int
    """About how many numbers it holds in memory. This sizes chunks and counts as work."""
    shared_rows: int = 0
    """Further evaluations, made once for all replicates."""
    least_replicates: int = 1
    shared_elements: int = 0
    """Further numbers, held once for all replicates."""
    nanoseconds: float = _USUAL_NS
    """Of one CPU core, for each element."""

    @property
    def least_samples(self) -> int:
        return self.shared_rows + self.rows * self.least_replicates

    def replicates(self, samples: int) -> int:
        return (samples - self.shared_rows) // self.rows

    def work(self, samples: int) -> int:
        return self.shared_elements + self.replicates(samples) * self.elements


def cost_of(estimator: str, policy: Policy, options: Options) -> Cost:
    """Each estimator of the catalog has a case."""
    layout, k = policy.layout, options.get("k", 1)
    variables, parameters = layout.variables, layout.parameters
    plain = _PLAIN_NS if layout.family.is_choice else _SLOW_NS
    match estimator:
        case "auto" | "rloo":
            return Cost(1, layout.row_size, least_replicates=2, nanoseconds=plain)
        case "exact" | "reinforce" | "arms" | "vimco" | "double_cv":
            return Cost(k, k * layout.row_size, nanoseconds=plain)
        case "arm" | "disarm":
            return Cost(2, 2 * parameters)
        case "ugc":
            return Cost(3, 3 * variables)
        case "ar" | "ars" | "arsm":
            allowed = int(policy.allowed_counts().max())
            rows = {"ar": 1, "ars": allowed, "arsm": 1 + math.comb(allowed, 2)}[estimator]
            return Cost(rows, variables * (rows + layout.categories))
        case "ram":
            rows = 1 + int((policy.allowed_counts() - 1).sum(-1).max())
            return Cost(rows, rows * variables + parameters)
        case "go" if not layout.family.is_real:
            return Cost(1 + variables, (1 + variables) * variables + parameters)
        case "go" | "pathwise" | "gumbel_softmax" | "st_gumbel" | "straight_through" | "reinmax":
            return Cost(1, point_elements(policy))
        case "lax" | "relax":
            return Cost(1, point_elements(policy) + 3 * parameters + HIDDEN_UNITS)
        case "gumbel_rao":
            return Cost(1, options["draws"] * parameters)
        case "muprop":
            return Cost(1, parameters, shared_rows=1)
        case "rebar":
            return Cost(3, 4 * parameters)
        case "rodeo":
            return Cost(k, k**2 * (variables + 1))
        case "corrected_reinmax":
            # The smallest replicate. Larger budgets have replicates of 4 to 7 rows.
            return Cost(2, 2 * parameters, nanoseconds=_SLOW_NS)
        case "sum_and_sample" | "unordered_set":
            return _of_search(estimator, policy, options["replicates"])
    raise LookupError(f"{estimator} has no cost")


def point_elements(policy: Policy) -> int:
    """Of one relaxed or reparameterised sample."""
    layout = policy.layout
    if layout.family.is_count:
        return layout.variables * count_window(policy)
    if layout.family.squash == "sigmoid":
        return layout.parameters * GAMMA_NODES
    return layout.variables * GAMMA_NODES if layout.family.positive else layout.parameters


def count_window(policy: Policy) -> int:
    """How many consecutive counts around its mean hold all the mass of any variable that matters.

    By Bernstein's inequality, with the ratio of variance to mean as the scale of the upper tail.
    """
    layout, logits = policy.layout, policy.logits.astype(np.float64) / policy.temperature
    total, top, tail = layout.total_count or 1.0, math.inf, np.ones(())
    if layout.distribution == "poisson":
        mean = variance = np.exp(logits)
    elif layout.distribution == "binomial":
        # The window is as wide for the failures as for the successes, so take the rarer.
        odds, top = np.exp(-np.abs(logits)), total
        mean = total * odds / (1 + odds)
        variance = mean / (1 + odds)
    else:
        odds = np.exp(-logits if layout.distribution == "geometric" else logits)
        mean, tail = total * odds, 1 + odds
        variance = mean * tail
    reach = np.sqrt(2 * _WINDOW_DEPTH * variance) + _WINDOW_DEPTH * tail
    return int(min((reach + np.minimum(mean, reach)).max() + 3, top + 1))


def _of_search(estimator: str, policy: Policy, replicates: int) -> Cost:
    """Priced by the row, since the size of the beam follows `samples`."""
    layout, variables = policy.layout, policy.layout.variables
    if variables > MOST_SEARCHED_VARIABLES:
        raise LimitExceeded(
            f"Variables of a problem: {variables:,} is over the limit of "
            f"{MOST_SEARCHED_VARIABLES:,} for sum_and_sample and unordered_set. Use `auto`."
        )
    values = count_window(policy) if layout.family.is_count else layout.categories
    if estimator == "sum_and_sample":
        # A step sorts up to 11 candidates for each row.
        each, least, shared = 2 * variables + 11, replicates + 1, variables * values
    else:
        # Each race starts from one prefix, and only then keeps many.
        each = (variables - 1) * values + variables + SET_NODES
        least, shared = 2 * replicates, replicates * values
    return Cost(1, each, least_replicates=least, shared_elements=shared, nanoseconds=_SLOW_NS)
