"""Whether an estimator suits a request, and whether the work and memory are within the limits."""

import math
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from gradmill_protocol.catalog.estimators import CATALOG, EstimatorSpec
from gradmill_protocol.catalog.prices import Price, price_of
from gradmill_protocol.catalog.workload import (
    answers_in_closed_form,
    enumerable_support,
    workload_of,
)
from gradmill_protocol.wire.encoding import MSGPACK
from gradmill_protocol.wire.errors import InvalidRequest, LimitExceeded
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import Ask, Callback, Estimate, ExternalReward, Tell
from gradmill_protocol.work.kinds import Compare, Work

_ERROR_BAR_REPLICATES = 8
# A deterministic reward's subsets are drawn all at once, so that every repeat is found.
_MOST_SUBSET_VALUES = 2**25
_HINT = "Lower `samples`, or split the batch."


def settle_samples(estimate: Estimate, limits: Limits, *, may_rise: bool, repeats: int = 1) -> int:
    """Check its `samples`, and return them. A default `may_rise` for a table, which is cheap."""
    name, policy, reward = estimate.estimator, estimate.policy, estimate.reward
    if reason := _objection(spec := CATALOG[name], estimate):
        others = [other.name for other in CATALOG.values() if not _objection(other, estimate)]
        raise InvalidRequest(
            f"estimator {name} {reason}. These would work: {', '.join(others)}.",
            code="unsuitable_estimator",
        )
    limits.check("max_samples", estimate.samples, "samples", "Average several requests.")
    if answers_in_closed_form(name, reward):
        return estimate.samples
    cost = spec.cost(policy, estimate.options)
    if may_rise and reward.is_table:
        wanted = cost.shared_rows + cost.rows * max(_ERROR_BAR_REPLICATES, cost.least_replicates)
        estimate = replace(estimate, samples=max(estimate.samples, min(wanted, limits.max_samples)))
    least = min(enumerable_support(estimate), math.inf if name == "exact" else cost.least_samples)
    if estimate.samples < least:
        raise _too_few(spec, estimate.samples, least, limits)
    _check_workload(estimate, limits, repeats)
    return estimate.samples


def _objection(spec: EstimatorSpec, estimate: Estimate) -> str | None:
    """Why this estimator cannot serve that distribution and reward, if it cannot."""
    layout, reward = estimate.policy.layout, estimate.reward
    distribution = layout.distribution
    if distribution not in spec.distributions:
        return f"does not serve {distribution} variables, only {', '.join(spec.distributions)}"
    if spec.name == "exact" and not layout.finite:
        return "lists every outcome, but a part of this problem has infinitely many"
    if spec.needs_deterministic and not reward.deterministic:
        return "needs a reward that is `deterministic`: set reward.deterministic if it is"
    if distribution in spec.needs_gradients and reward.per_example:
        return "uses the reward's gradient, whose minibatch error `per_example` cannot measure"
    if distribution in spec.needs_gradients and not reward.differentiable:
        return "needs a reward that is `differentiable`: set reward.differentiable if it is"
    return None


def _too_few(spec: EstimatorSpec, samples: int, least: float, limits: Limits) -> InvalidRequest:
    if least <= limits.max_samples:
        need = f"at least {least:.0f} here. Raise `samples`"
        if "k" in spec.options.model_fields and samples > 1:
            need += f", or lower the estimator's `k` to {samples}"
    else:
        need = f"at least {least:.3g} here, which is over the limit. Use `auto`"
    return InvalidRequest(
        f"samples is {samples}, but one estimate by {spec.name} needs {need}.",
        code="too_few_samples",
    )


def _check_workload(estimate: Estimate, limits: Limits, repeats: int) -> None:
    name, samples, reward = estimate.estimator, estimate.samples, estimate.reward
    problems, layout, load = estimate.policy.problems, estimate.policy.layout, workload_of(estimate)
    if load.method == "sampling" and CATALOG[name].without_replacement:
        limits.check("max_distinct_samples", samples, f"samples of {name}", "Use `auto`.")
    at_once = name == "auto" and load.method == "sampling" and reward.deterministic
    if at_once and layout.family.is_subset and load.row_elements > _MOST_SUBSET_VALUES:
        raise LimitExceeded(
            f"samples x items: {load.row_elements:,} is over the limit of {_MOST_SUBSET_VALUES:,} "
            "for `auto` on a deterministic reward of subsets. Lower `samples`, or use `rloo`."
        )
    what = f"Elements in one replicate of {name}"
    limits.check("max_replicate_elements", load.replicate_elements, what, "Use `auto` or `rloo`.")
    work, rows = problems * (load.elements + layout.working_size) * repeats, problems * load.rows
    limits.check("max_work", work, "Work (problems x samples x row size)", _HINT)
    if type(reward) is ExternalReward:
        if reward.terms:
            limits.check("max_elements", rows * reward.terms.count, "Rows x terms of an ask", _HINT)
        limits.check("max_ask_rows", rows, "Rows of an ask", _HINT)
        limits.check("max_ask_elements", problems * load.elements, "Elements of an ask", _HINT)


def check_kept_rows(estimate: Estimate, limits: Limits) -> None:
    """Rounds keep every problem's rows, and dropping keeps those of one problem at a time."""
    if estimate.precision or estimate.reward.on_missing == "drop":
        problems, load = estimate.policy.problems, workload_of(estimate)
        cause = "`precision`" if estimate.precision else 'on_missing: "drop"'
        limits.check("max_samples", problems * load.rows, f"Problems x samples with {cause}", _HINT)
        kept = load.row_elements * (problems if estimate.precision else 1)
        limits.check("max_ask_elements", kept, f"Elements kept for {cause}", _HINT)


def check_memory(work: Work, price: Price, limits: Limits) -> None:
    """For any work, once it has its price. A tell's memory was checked with its ask."""
    if price.needed_bytes <= limits.max_request_memory_bytes or isinstance(work, Tell):
        return
    hint = "Split the request."
    if isinstance(work, Compare):
        hint = "Name fewer `estimators`, or compare them on a smaller problem."
    elif isinstance(work, Estimate | Ask):
        estimate = work.estimate if isinstance(work, Ask) else work
        hint = _how_to_fit(estimate, price, limits.max_request_memory_bytes)
    limits.check("max_request_memory_bytes", price.needed_bytes, "Bytes of memory needed", hint)


def _how_to_fit(estimate: Estimate, price: Price, allowed: int) -> str:
    one_problem = price.needed_bytes - price.held_bytes * (1 - 1 / estimate.policy.problems)
    changes = ["split the batch"] if one_problem <= allowed else []
    for alternatives in (_other_settings(estimate), _fewer_samples(estimate)):
        fitting = (text for text, other in alternatives if price_of(other).needed_bytes <= allowed)
        changes += islice(fitting, 1)
    if not changes:
        return (
            "One problem is computed whole, so it must be smaller. If its variables earn separate "
            "rewards, send them as a batch."
        )
    return f"To fit, {', or '.join(changes)}."


def _other_settings(estimate: Estimate) -> Iterator[tuple[str, Estimate]]:
    """Those that change the result least come first."""
    reward = estimate.reward
    if isinstance(reward, Callback):
        packed, serial = replace(reward, media_type=MSGPACK), replace(reward, concurrency=1)
        yield 'set reward.format to "msgpack"', replace(estimate, reward=packed)
        yield "set reward.concurrency to 1", replace(estimate, reward=serial)
    yield 'set `diagnostics` to "summary"', replace(estimate, full_diagnostics=False)
    for name in ("auto", "rloo") if reward.is_table else ("rloo",):
        options = CATALOG[name].options().model_dump()
        yield f"use `{name}`", replace(estimate, estimator=name, options=options)


def _fewer_samples(estimate: Estimate) -> Iterator[tuple[str, Estimate]]:
    if estimate.estimator == "exact":
        return
    least = CATALOG[estimate.estimator].cost(estimate.policy, estimate.options).least_samples
    samples = estimate.samples
    while samples > least:
        samples = max(least, samples // 2)
        yield f"lower `samples` to {samples:,}", replace(estimate, samples=samples)
