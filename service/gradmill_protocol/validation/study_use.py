"""What `study` requires of an estimate, a job or an ask."""

from typing import Any

from gradmill_protocol.catalog.workload import sends_points
from gradmill_protocol.studies.gradients import sizes_of
from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.validation.studies import check_sizes, difference, read_name
from gradmill_protocol.wire.errors import Conflict, InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import Estimate


def check_study(estimate: Estimate, limits: Limits) -> None:
    estimator, layout = estimate.estimator, estimate.policy.layout
    if not estimate.samples and (not estimate.study or estimator != "auto" or estimate.precision):
        raise InvalidRequest(
            "samples must be at least 1. 0 gives a gradient from the rows of a `study` alone, "
            "with the estimator `auto` and without `precision`."
        )
    if estimate.study is None:
        return
    if estimate.batched:
        raise InvalidRequest("A study holds one reward function, so it cannot go with `batched`.")
    if not layout.family.is_choice:
        raise InvalidRequest(
            f"A study holds categorical or bernoulli variables, not {layout.distribution} ones."
        )
    if estimate.reward.is_table:
        raise InvalidRequest(
            "A table needs no evaluations, so there is nothing for a study to keep. "
            "Leave `study` out, or use a callback or an ask."
        )
    if sends_points(estimate):
        raise InvalidRequest(
            f"estimator {estimator} needs the reward's gradients, which a study does not keep. "
            "Use `auto`, or leave `study` out.",
            code="unsuitable_estimator",
        )
    limits.check("max_study_variables", layout.variables, "Variables of a study", "Use fewer.")
    check_sizes(sizes_of(layout), limits)


def study_named_in(document: object) -> str | None:
    name = document.get("study") if isinstance(document, dict) else None
    return read_name(name) if isinstance(name, str) else None


def as_deterministic(document: dict[str, Any]) -> dict[str, Any]:
    """The request of a deterministic study need not say again that its reward is."""
    if (reward := document.get("reward")) is None:
        reward = {}
    if not isinstance(reward, dict):
        return document
    if reward.get("per_example") is True:
        raise Conflict("This study is deterministic, and a `per_example` reward is not.")
    return document | {"reward": reward | {"deterministic": True}}


def definition_for(estimate: Estimate) -> Definition:
    sizes = sizes_of(estimate.policy.layout)
    return Definition(sizes, estimate.reward.deterministic, (False,) * len(sizes))


def check_suits(stored: Definition, needed: Definition) -> None:
    if stored.minimize or stored.has_range:
        raise Conflict(
            "A gradient raises a reward over listed values, so its study cannot have `minimize`, "
            "or a variable with `low` and `high`. Use another study."
        )
    if stored.sizes != needed.sizes:
        raise Conflict(
            "The study's sizes are not those of `logits`: "
            f"{difference(stored.sizes, needed.sizes)}. Use another study."
        )
    if stored.deterministic != needed.deterministic:
        raise Conflict(
            f"The study is {'' if stored.deterministic else 'not '}deterministic, and the reward "
            "says otherwise. Change reward.deterministic, or use another study."
        )
