"""Requests to /v1/compare."""

from typing import Any

from msgspec.structs import replace

from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.requests import CompareRequest
from gradmill_protocol.validation.budget import settle_samples
from gradmill_protocol.validation.estimate import build_estimate, read_estimator, read_problems
from gradmill_protocol.validation.rewards import read_reward
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import AnyReward, BlackBox, Tables
from gradmill_protocol.work.kinds import Compare


def read_compare(document: object, limits: Limits, *, background: bool = False) -> Compare:
    request = parse(CompareRequest, document)
    if request.study is not None or request.samples == 0:
        raise InvalidRequest(
            "A comparison draws at least 1 of `samples` afresh for each estimator, and takes no "
            "`study`."
        )
    if request.precision is not None:
        raise InvalidRequest(
            "A comparison gives each estimator equal `samples`. Leave `precision` out."
        )
    if request.run is not None:
        raise InvalidRequest("A comparison is no step of training. Leave `run` out.")
    if request.state is not None and request.state.strip().lower() != "new":
        raise InvalidRequest(
            'A `state` belongs to one estimator. Send "new" to let each learn over its repeats.'
        )
    # A request file for /v1/estimate can be compared as it is, whichever estimator it names.
    own = read_estimator(request.estimator, "estimator")
    policy = read_problems(request, limits)
    reward = read_reward(request, policy, limits)
    if request.black_box:
        reward = _hide(reward, request)
    plain = request.model_copy(update={"estimator": "auto"})
    estimate = build_estimate(plain, policy, reward, limits, background)

    def settle(choice: tuple[str, dict[str, Any]], samples: int, may_rise: bool = False) -> int:
        trial = replace(estimate, estimator=choice[0], options=choice[1], samples=samples)
        return settle_samples(trial, limits, may_rise=may_rise, repeats=request.repeats)

    if request.estimators is not None:
        choices = [read_estimator(c, f"estimators[{i}]") for i, c in enumerate(request.estimators)]
        # All get one budget. Without `samples`, it is the largest of their defaults.
        estimate.samples = max(settle(c, estimate.samples, not request.samples) for c in choices)
    else:
        choices = [
            own if name == own[0] else (name, dict(spec.options()))
            for name, spec in CATALOG.items()
            if not spec.other_objective
        ]

    def objection(choice: tuple[str, dict[str, Any]], samples: int) -> InvalidRequest | None:
        try:
            settle(choice, samples)
        except InvalidRequest as refusal:
            return refusal
        return None

    objections = [(choice, objection(choice, estimate.samples)) for choice in choices]
    contenders = [choice for choice, refusal in objections if refusal is None]
    refusals = [(choice[0], refusal) for choice, refusal in objections if refusal]
    if refusals and (request.estimators or not contenders):
        raise refusals[0][1]
    budgets = sorted(set(request.smaller_samples or ()), reverse=True)
    if budgets and budgets[0] >= estimate.samples:
        raise InvalidRequest(f"smaller_samples must all be under samples, {estimate.samples:,}.")
    smaller = [
        (index, samples)
        for index, choice in enumerate(contenders)
        for samples in budgets
        if objection(choice, samples) is None
    ]
    skipped = [(name, refusal.code) for name, refusal in refusals]
    return Compare(estimate, contenders, request.repeats, smaller, skipped)


def _hide(reward: AnyReward, request: CompareRequest) -> BlackBox:
    """A table is deterministic, unless the request rehearses for a reward that is not."""
    if not isinstance(reward, Tables):
        raise InvalidRequest("black_box is for a table or factors. A callback is one already.")
    traits = request.reward
    deterministic = traits.deterministic or "deterministic" not in traits.model_fields_set
    return BlackBox(deterministic, traits.differentiable, tables=reward)
