"""Requests to /v1/compare."""

from typing import Any

from gradmill_protocol.catalog.estimators import CATALOG, ESTIMATOR_OPTIONS
from gradmill_protocol.requests.compare import CompareRequest
from gradmill_protocol.validation.budget import settle_samples
from gradmill_protocol.validation.estimate import (
    build_estimate,
    parse_with_reward,
    read_problems,
    read_reward,
)
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse_named
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.compare import Compare


def read_compare(document: object, limits: Limits) -> Compare:
    request = parse_with_reward(CompareRequest, document, limits)
    if request.state is not None and request.state.strip().lower() != "new":
        raise InvalidRequest(
            'A `state` belongs to one estimator. Send "new" to let each learn over its repeats.'
        )
    # A request file for /v1/estimate can be compared as it is, whichever estimator it names.
    own = _read_choice(request.estimator, "estimator")
    policy = read_problems(request, limits)
    reward = read_reward(request, policy, limits)
    estimate = build_estimate(
        request.model_copy(update={"estimator": "auto"}), policy, reward, limits
    )
    named = request.estimators is not None
    if request.estimators is not None:
        choices = [_read_choice(c, f"estimators[{i}]") for i, c in enumerate(request.estimators)]
        # Left out, `samples` rises for a table, and stays equal for all.
        estimate.samples = max(
            settle_samples(CATALOG[name], options, policy, reward, request.samples, limits)
            for name, options in choices
        )
    else:
        choices = [
            own if name == own[0] else (name, dict(spec.options()))
            for name, spec in CATALOG.items()
            if not spec.other_objective
        ]
    contenders, refusals = [], []
    for name, options in choices:
        try:
            settle_samples(
                CATALOG[name], options, policy, reward, estimate.samples, limits, request.repeats
            )
            contenders.append((name, options))
        except InvalidRequest as refusal:
            refusals.append(refusal)
    if refusals and (named or not contenders):
        raise refusals[0]
    return Compare(estimate, contenders, request.repeats)


def _read_choice(choice: object, field: str) -> tuple[str, dict[str, Any]]:
    name, options = parse_named(choice, ESTIMATOR_OPTIONS, field)
    return name, dict(options)
