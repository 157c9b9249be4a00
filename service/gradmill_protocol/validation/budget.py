"""Whether an estimator suits a request, and what it may spend."""

import math

from gradmill_protocol.catalog import CATALOG, Entry
from gradmill_protocol.costs import Options
from gradmill_protocol.errors import InvalidRequest
from gradmill_protocol.layout import Policy
from gradmill_protocol.limits import Limits
from gradmill_protocol.requests import DEFAULT_SAMPLES
from gradmill_protocol.work import Callback, Caller, Tables

_REPLICATES_FOR_AN_ERROR_BAR = 8


def answers_in_closed_form(estimator: str, reward: Tables | Caller) -> bool:
    return isinstance(reward, Tables) and estimator in ("auto", "exact")


def row_cost(reward: Tables | Caller, with_gradients: bool) -> int:
    """Numbers read to evaluate one row. A point touches every entry of a table."""
    if not isinstance(reward, Tables):
        return 0
    if with_gradients:
        return sum(group.tables[0].size for group in reward.groups)
    return 0 if reward.separable else sum(group.variables.size for group in reward.groups)


def objection(entry: Entry, distribution: str, reward: Tables | Caller) -> str | None:
    """Why this estimator cannot serve that distribution and reward, if it cannot."""
    if distribution not in entry.distributions:
        return f"does not serve {distribution} variables, only {', '.join(entry.distributions)}"
    if entry.needs_deterministic and not reward.deterministic:
        return "needs a reward that is `deterministic`: set reward.deterministic if it is"
    if distribution in entry.needs_gradients and not reward.differentiable:
        return "needs a reward that is `differentiable`: set reward.differentiable if it is"
    return None


def settle_samples(
    entry: Entry,
    options: Options,
    policy: Policy,
    reward: Tables | Caller,
    requested: int | None,
    limits: Limits,
    repeats: int = 1,
) -> int:
    """Return the budget of each problem, or refuse the request."""
    _check_suits(entry, policy.layout.distribution, reward)
    samples = requested or DEFAULT_SAMPLES
    limits.check("max_samples", samples, "samples", "Average several requests.")
    if answers_in_closed_form(entry.name, reward):
        return samples
    cost = entry.cost(policy, options)
    if requested is None and isinstance(reward, Tables):
        for_error_bar = cost.shared_rows + cost.rows * _REPLICATES_FOR_AN_ERROR_BAR
        samples = max(samples, min(max(for_error_bar, cost.least_samples), limits.max_samples))
    support = policy.largest_support() if entry.enumerates and reward.deterministic else math.inf
    least = support if entry.name == "exact" else min(cost.least_samples, support)
    if samples < least:
        raise _too_few(entry, samples, least, limits)
    if samples >= support:
        rows, held = int(support), policy.layout.variables
        elements = rows * held
    else:
        rows, held, elements = samples, cost.elements, cost.work(samples)
        if entry.without_replacement:
            limits.check("max_distinct_samples", samples, f"samples of {entry.name}", "Use `auto`.")
            held = elements
    elements += rows * row_cost(reward, policy.layout.distribution in entry.needs_gradients)
    what = f"Elements in one replicate of {entry.name}"
    limits.check("max_replicate_elements", held, what, "Use `auto` or `rloo`.")
    cure = "Lower `samples`, or split the batch."
    work = policy.problems * (elements + policy.layout.parameters) * repeats
    limits.check("max_work", work, "Work (problems x samples x row size)", cure)
    if not isinstance(reward, Tables | Callback):
        limits.check("max_ask_rows", policy.problems * rows, "Rows of an ask", cure)
        limits.check("max_ask_elements", policy.problems * elements, "Elements of an ask", cure)
    return samples


def _check_suits(entry: Entry, distribution: str, reward: Tables | Caller) -> None:
    if (reason := objection(entry, distribution, reward)) is not None:
        others = [e.name for e in CATALOG.values() if not objection(e, distribution, reward)]
        raise InvalidRequest(
            f"estimator {entry.name} {reason}. These would work: {', '.join(others)}.",
            code="unsuitable_estimator",
        )


def _too_few(entry: Entry, samples: int, least: float, limits: Limits) -> InvalidRequest:
    if least <= limits.max_samples:
        need = f"at least {least:.0f} here. Raise `samples`"
    else:
        need = f"at least {least:.3g} here, which is over the limit. Use `auto`"
    return InvalidRequest(
        f"samples is {samples}, but one estimate by {entry.name} needs {need}.",
        code="too_few_samples",
    )
