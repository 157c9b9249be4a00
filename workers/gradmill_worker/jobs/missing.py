"""What a null or NaN reward becomes before the engine sees it."""

import numpy as np

from gradmill_engine import Answer
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate, OnMissing
from gradmill_queue.jobs import Reply

REFUSAL_HINT = 'Send a number, or set `on_missing` to "drop" or to the reward that a failure earns.'


def missing_rows(rewards: Array) -> Array:
    """[rows] of booleans."""
    return np.asarray(np.isnan(rewards).any(tuple(range(1, rewards.ndim))))


def fill_of(on_missing: OnMissing) -> float:
    """The engine takes NaN for a dropped row."""
    return np.nan if isinstance(on_missing, str) else on_missing


def filled(answer: Answer, fill: float | Array) -> Answer:
    """`fill` is one number, or one for each row."""
    fills = np.reshape(fill, (-1,) + (1,) * (answer.rewards.ndim - 1))
    return Answer(np.where(np.isnan(answer.rewards), fills, answer.rewards), answer.gradients)


def report_missing(reply: Reply, estimate: Estimate, problems: Array) -> None:
    """`problems` holds each missing row's. The engine cannot count those that got a number."""
    counts = np.bincount(problems, minlength=estimate.policy.problems)
    reply["diagnostics"]["missing"] = counts if estimate.batched else int(counts[0])
