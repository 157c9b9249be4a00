"""What `study` requires of an estimate, a job or an ask, and what those take from the study."""

from typing import Any

import numpy as np

from gradmill_protocol.catalog.workload import sends_points
from gradmill_protocol.studies.rows import Definition, StudyRows
from gradmill_protocol.studies.study import Study
from gradmill_protocol.validation.studies import check_sizes, difference, read_name
from gradmill_protocol.wire.errors import Conflict, InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import AnyReward, Estimate, StudyUse
from gradmill_protocol.work.layout import Layout, Policy

# A fit's time grows as the cube of its rows. With no draws to correct it, it is given more.
MOST_PAST_ROWS, MOST_PAST_ROWS_ALONE = 1024, 2048
_MOST_PAST_VALUES = 2**21
_VALUES_AT_ONCE = 2**15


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


def sizes_of(layout: Layout) -> tuple[int, ...]:
    sizes = layout.sizes or (layout.categories,)
    return sizes * (layout.variables // len(sizes))


def use_of(study: Study, rows: StudyRows, estimate: Estimate) -> StudyUse:
    """For `auto`, with the outcomes that are likeliest under the policy, most likely first.

    The choice is made before the request draws, and travels with it. So none of its own rows is
    among them, even when it is resumed, and its estimate stays unbiased.
    """
    use = StudyUse(study.head.name, study.head.id, len(rows))
    if estimate.estimator != "auto":
        return use
    means = _means(rows, estimate.reward)
    log_probs = _log_probs(estimate.policy, rows.outcomes)
    usable = np.flatnonzero(~np.isnan(means) & np.isfinite(log_probs))
    most = MOST_PAST_ROWS if estimate.samples else MOST_PAST_ROWS_ALONE
    most = min(most, _MOST_PAST_VALUES // len(rows.definition.sizes))
    chosen = usable[np.argsort(-log_probs[usable], kind="stable")[:most]]
    if len(chosen):
        use.samples, use.rewards = rows.outcomes[chosen], means[chosen]
    return use


def _means(rows: StudyRows, reward: AnyReward) -> Array:
    """A sample that fails for certain earns the request's `on_missing`, where that is a number."""
    means = rows.totals.means
    if isinstance(reward.on_missing, str):
        return means
    if rows.definition.deterministic:
        return np.where(np.isnan(means), reward.on_missing, means)
    tries, counts = rows.tries, rows.totals.counts
    return np.asarray(
        (np.nan_to_num(means) * counts + reward.on_missing * (tries - counts)) / tries
    )


@np.errstate(over="ignore", invalid="ignore")
def _log_probs(policy: Policy, samples: Array) -> Array:
    """Up to a constant and the temperature."""
    logits = policy.logits[0].astype(np.float64)
    if policy.layout.family.is_bit:
        logits = np.minimum(np.stack([-logits, logits], 1), 0)
    # A flat lookup in blocks that fit the cache is several times as fast as one by two indices.
    starts, step = np.arange(len(logits)) * logits.shape[1], max(_VALUES_AT_ONCE // len(logits), 1)
    blocks = (samples[first : first + step] + starts for first in range(0, len(samples), step))
    return np.concatenate([np.zeros(0), *(logits.take(block).sum(1) for block in blocks)])
