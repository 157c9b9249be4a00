"""Requests for one estimate: /v1/estimate, /v1/jobs and /v1/ask."""

import secrets
from typing import Any

from gradmill_protocol import requests
from gradmill_protocol.catalog.estimators import ESTIMATOR_OPTIONS
from gradmill_protocol.requests import LARGEST_SEED, PolicyFields, SamplingFields
from gradmill_protocol.validation.budget import check_kept_rows, settle_samples
from gradmill_protocol.validation.labels import read_labels
from gradmill_protocol.validation.policy import (
    FORBID_HINT,
    SIZES_HINT,
    check_samples_fit,
    read_policy,
)
from gradmill_protocol.validation.rewards import check_learned_terms, read_reward, read_traits
from gradmill_protocol.validation.studies import read_name
from gradmill_protocol.validation.study_use import check_study
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse, parse_named
from gradmill_protocol.wire.flat import has_flat_tensor
from gradmill_protocol.wire.limits import DEFAULT_DEADLINE_S, DEFAULT_JOB_DEADLINE_S, Limits
from gradmill_protocol.wire.tensors import as_floats, read_tensor
from gradmill_protocol.work.estimates import AnyReward, Ask, Estimate, RunUse, StudyUse
from gradmill_protocol.work.layout import Policy
from gradmill_protocol.work.state import read_state

_DEFAULT_SAMPLES = 256
_ONE_NUMBER = "A study keeps one number for each row. Leave one out."
_FIXED_BUDGET = "Set `samples`, and read the error from `interval`."
_CONFLICTS = {
    ("run", "state"): "The server keeps a run's `state`. Send `run` or `state`, not both.",
    ("seeded", "deterministic"): "A reward that changes with its seed cannot be `deterministic`. "
    "If it has no noise, leave `seeded` out.",
    ("per_example", "deterministic"): "A reward that changes with its minibatch cannot be "
    "`deterministic`. If the examples are always the same, send their mean.",
    ("per_example", "precision"): "The minibatch causes an error that more rows do not shrink. "
    "Leave one out.",
    ("seeded", "per_example"): "Send the mean over the examples.",
    ("terms", "per_example"): "Send the mean over the examples.",
    ("seeded", "study"): _ONE_NUMBER,
    ("terms", "study"): _ONE_NUMBER,
    ("seeded", "precision"): _FIXED_BUDGET,
    ("terms", "precision"): _FIXED_BUDGET,
}


def read_estimate(document: object, limits: Limits, *, background: bool = False) -> Estimate:
    if isinstance(document, dict) and document.get("study") and document.get("reward") is None:
        document = document | {"reward": {}}
    request = parse(requests.EstimateRequest, document)
    policy = read_problems(request, limits)
    return build_estimate(request, policy, read_reward(request, policy, limits), limits, background)


def read_ask(document: object, limits: Limits) -> Ask:
    request = parse(requests.AskRequest, document)
    policy = read_problems(request, limits)
    reward = read_traits(request.reward, policy, limits)
    estimate = build_estimate(request, policy, reward, limits, background=False)
    estimate.compact_samples = request.compact_samples
    return Ask(estimate)


def read_problems(request: SamplingFields, limits: Limits) -> Policy:
    logits = as_floats(
        read_tensor(request.logits, "logits", limits, ragged_hint=SIZES_HINT, null_hint=FORBID_HINT)
    )
    if request.batched:
        if logits.ndim == 0:
            raise InvalidRequest("With `batched`, logits needs a first axis that counts problems.")
        limits.check("max_problems", len(logits), "Problems in the batch", "Split the batch.")
    policy = read_policy(request, logits, int(request.batched), "problem {}".format, limits)
    check_samples_fit(policy, logits.shape)
    return policy


def read_estimator(choice: object, field: str) -> tuple[str, dict[str, Any]]:
    name, options = parse_named(choice, ESTIMATOR_OPTIONS, field)
    return name, dict(options)


def read_deadline(request: PolicyFields, limits: Limits, background: bool = False) -> float:
    if request.deadline_s is None:
        default = DEFAULT_JOB_DEADLINE_S if background else DEFAULT_DEADLINE_S
        return min(default, limits.max_deadline_s)
    limits.check("max_deadline_s", min(request.deadline_s, 1e30), "deadline_s", "Lower it.")
    return request.deadline_s


def read_run(request: PolicyFields) -> RunUse | None:
    return None if request.run is None else RunUse(read_name(request.run, "run", new=True))


def build_estimate(
    request: SamplingFields, policy: Policy, reward: AnyReward, limits: Limits, background: bool
) -> Estimate:
    name, options = read_estimator(request.estimator, "estimator")
    _check_combination(request, reward)
    # A run's own state takes the place of this one when the request is accepted.
    state = "new" if (run := read_run(request)) else request.state
    estimate = Estimate(
        policy=policy,
        reward=reward,
        estimator=name,
        options=options,
        samples=_DEFAULT_SAMPLES if request.samples is None else request.samples,
        seed=secrets.randbelow(LARGEST_SEED + 1) if request.seed is None else request.seed,
        batched=request.batched,
        full_diagnostics=request.diagnostics != "summary",
        compact=request.diagnostics == "compact",
        flat=has_flat_tensor(request.logits),
        deadline_s=read_deadline(request, limits, background),
        state=None if state is None else read_state(state, name, policy.layout),
        problem_ids=_read_problem_ids(request, policy, limits),
        precision=request.precision,
        study=None if request.study is None else StudyUse(read_name(request.study, new=True)),
        run=run,
    )
    check_study(estimate, limits)
    if estimate.samples:
        estimate.samples = settle_samples(estimate, limits, may_rise=request.samples is None)
        check_kept_rows(estimate, limits)
    check_learned_terms(estimate)
    return estimate


def _check_combination(request: SamplingFields, reward: AnyReward) -> None:
    traits = ("seeded", "terms", "per_example", "deterministic")
    used = request.model_fields_set | {trait for trait in traits if getattr(reward, trait)}
    for (first, second), hint in _CONFLICTS.items():
        if first in used and second in used:
            raise InvalidRequest(f"`{first}` cannot go with `{second}`. {hint}")
    if request.precision and request.precision > 1:
        raise InvalidRequest(
            f"precision is {request.precision:g}, but it is a share of the gradient's length, "
            "at most 1. For 10%, send 0.1."
        )
    if request.precision and request.samples is None:
        raise InvalidRequest(
            "precision needs `samples`, the most reward evaluations that it may spend."
        )


def _read_problem_ids(request: SamplingFields, policy: Policy, limits: Limits) -> list[str] | None:
    if request.problem_ids is None:
        return None
    if not request.batched or (request.state is None and request.run is None):
        raise InvalidRequest('problem_ids needs `batched`, and `run` or "state": "new".')
    return read_labels(request.problem_ids, "problem_ids", policy.problems, "problem", limits)
