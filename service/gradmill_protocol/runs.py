"""A training run: what is kept of it, and how it is going. These structs are stored: see `stored`.

One step's `snr` cannot say how a run is going: the trends of reward and entropy do.
"""

import math
from itertools import groupby, pairwise
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from gradmill_protocol.wire.encoding import rfc3339

Step: TypeAlias = dict[str, Any]
"""The fields of `RunStep` that are known, without `signal`. It may stand for several steps."""

RECENT_STEPS = 20
MOST_TERMS = 100
MOST_OLDER_STEPS = 1000
_BINS = 64
_REMEMBERED_IDS = 32

_LAST_FEW = 5
_SETTLED_SHARE = 0.02
# Standard errors of a slope. Together they find a trend in about 2% of the steps of pure noise.
_SUDDEN, _SLOW = 3.0, 2.4
# A smooth curve leaves residuals that are nearly all alike, which must not hide its rise.
_MOST_CORRELATION = 0.7
# Rewards that differ by less than this share of their size differ by rounding.
_ROUNDING = 1e-12

_ADVICE = {
    "starting": f"It is too early to judge: a trend needs {RECENT_STEPS} steps.",
    "settled": "The policy has stopped exploring; if its reward is not good enough, start again "
    "with a lower learning rate or an entropy bonus.",
    "no_signal": "Most problems' rewards are all equal, which teaches nothing; unless they are "
    "solved, give partial credit, use easier problems or draw more samples.",
    "improving": "The reward is rising by more than its scatter, so keep going.",
    "worsening": "The reward is falling; check that you step along the gradient, which points "
    "uphill, and then try a lower learning rate.",
    "flat": "The reward shows no trend; unless it has converged, check that the parameters are "
    "updated, and then try another learning rate or more samples.",
    "unrewarded": "These steps hold no reward to judge; file rollouts with whole episodes under "
    "this run too.",
    "store_full": "The server has no room for this run's latest steps or lessons; delete a run, "
    "or raise GRADMILL_MAX_RUN_BYTES.",
}


class Filing(Struct):
    """What one answered request adds to its run."""

    id: str
    at: float
    figures: Step
    evaluations: int = 0
    problem: str = ""
    """That of an estimate. Rollouts and PPO have none."""
    is_ppo: bool = False


class Run(Struct):
    """All that a step reads and writes, beside the state. It does not grow with the run."""

    name: str
    id: str
    created_at: float
    updated_at: float
    problem: str = ""
    """What its estimates must have in common."""
    shared: bool = False
    """Whether its owner must leave room for others."""
    # A float always takes the same room, so a step can be counted even in a full store.
    steps: float = 0.0
    evaluations: float = 0.0
    store_full: bool = False
    has_rollouts: bool = False
    first_spread: float = 0.0
    recent: list[Step] = []
    """Older steps are in a record of their own, which was last written at `archived_at`."""
    archived_at: float = 0.0
    reward_sums: list[float] = []
    """Over the whole run, in bins of `bin_width` rewards. The last bin may be unfinished."""
    bin_width: int = 1
    rewarded: int = 0
    filed_ids: list[str] = []

    def suits(self, problem: str) -> bool:
        return not (problem and self.problem) or problem == self.problem

    def add(self, filing: Filing) -> None:
        """A job that is delivered again, or a tell that is sent twice at once, counts once."""
        if filing.id in self.filed_ids:
            return
        self.filed_ids = [*self.filed_ids[1 - _REMEMBERED_IDS :], filing.id]
        self.updated_at, figures = filing.at, filing.figures
        self.problem = self.problem or filing.problem
        self.first_spread = self.first_spread or figures.get("spread", 0.0)
        if filing.is_ppo and self.has_rollouts:
            self._add_update(figures)
            return
        self.has_rollouts |= not (filing.problem or filing.is_ppo)
        self.steps += 1
        self.evaluations += filing.evaluations
        counts = {"step": int(self.steps), "steps": 1, "evaluations": int(self.evaluations)}
        self.recent.append(counts | figures)
        if "expected_reward" in figures:
            self._add_reward(figures["expected_reward"])

    def _add_update(self, figures: Step) -> None:
        """A step holds the means over its PPO minibatches. Its rewards remain the buffer's."""
        for step in self.recent[-1:]:
            step["updates"] = updates = step.get("updates", 0) + 1
            for name in figures.keys() - {"updates", "no_signal_share"}:
                old = step.get(name, figures[name])
                step[name] = old + (figures[name] - old) / updates

    def _add_reward(self, reward: float) -> None:
        if not self.rewarded % self.bin_width:
            self.reward_sums.append(0.0)
        self.reward_sums[-1] += reward
        self.rewarded += 1
        if self.rewarded == _BINS * self.bin_width:
            self.reward_sums = np.reshape(self.reward_sums, (-1, 2)).sum(1).tolist()
            self.bin_width *= 2


class OlderSteps(Struct):
    steps: list[Step] = []

    def followed_by(self, recent: list[Step]) -> list[Step]:
        """A step is in both records for a moment."""
        last = self.steps[-1]["step"] if self.steps else 0
        return self.steps + [step for step in recent if step["step"] > last]


def merged(steps: list[Step]) -> list[Step]:
    """At most `MOST_OLDER_STEPS`. Each covers a power of two, so that none is ever split."""
    last = steps[-1]["step"] if steps else 1
    width = 1 << ((last - 1) // MOST_OLDER_STEPS).bit_length()
    groups = (list(group) for _, group in groupby(steps, lambda step: (step["step"] - 1) // width))
    return [group[0] if len(group) == 1 else _as_one(group) for group in groups]


def _as_one(steps: list[Step]) -> Step:
    one = {"step": steps[-1]["step"], "evaluations": steps[-1]["evaluations"]}
    one["steps"] = sum(step["steps"] for step in steps)
    for name in set[str]().union(*steps) - one.keys():
        known = [step for step in steps if name in step]
        weights = np.array([step["steps"] for step in known], float)
        weights, values = weights / weights.sum(), np.array([step[name] for step in known])
        # The steps' errors are independent, so they add in squares.
        is_error = name == "expected_reward_interval"
        one[name] = math.hypot(*(weights * values)) if is_error else (weights @ values).tolist()
    return one


def summary_of(run: Run) -> dict[str, Any]:
    recent = run.recent[-RECENT_STEPS:]
    rewards = _known(recent, "expected_reward")
    status = _status_of(run, recent, rewards)
    unrewarded = status == "flat" and not run.rewarded
    return {
        "name": run.name,
        "steps": int(run.steps),
        "evaluations": int(run.evaluations),
        "status": status,
        "advice": _ADVICE[
            "store_full" if run.store_full else "unrewarded" if unrewarded else status
        ],
        "expected_reward": _mean(rewards[-_LAST_FEW:]) if rewards else None,
        "entropy": next(reversed(_known(recent[-2:], "entropy")), None),
        "signal": signal_of(recent),
        "created_at": rfc3339(run.created_at),
        "updated_at": rfc3339(run.updated_at),
    }


def signal_of(steps: list[Step]) -> float | None:
    variance = sum(_known(steps, "variance"))
    signal = sum(_known(steps, "squared_length")) / variance - 1 if variance else math.nan
    return signal if math.isfinite(signal) else None


def _status_of(run: Run, recent: list[Step], rewards: list[float]) -> str:
    if run.steps < RECENT_STEPS:
        return "starting"
    few = recent[-_LAST_FEW:]
    spreads = [spread / run.first_spread for spread in _known(few, "spread") if run.first_spread]
    shares = [_mean(each) for each in (_known(few, "entropy_share"), spreads) if each]
    if shares and max(shares) < _SETTLED_SHARE:
        return "settled"
    if _mean(_known(recent, "no_signal_share")) > 0.5:
        return "no_signal"
    # The last steps show a sudden change, and the last half of the run a slow one.
    bins = run.reward_sums[: run.rewarded // run.bin_width]
    half = max(2 * RECENT_STEPS // run.bin_width, len(bins) // 2)
    for values, threshold in (rewards, _SUDDEN), (bins[-half:], _SLOW):
        if abs(trend := _trend(values)) > threshold:
            return "improving" if trend > 0 else "worsening"
    return "flat"


def _trend(values: list[float]) -> float:
    """A least-squares slope over its standard error. That allows for AR(1) residuals, as when
    neighbouring steps share their contexts or their episodes."""
    if (count := len(values)) < RECENT_STEPS // 2:
        return 0.0
    mean, size = _mean(values), max(map(abs, values)) or 1.0
    points = [(at - (count - 1) / 2, (value - mean) / size) for at, value in enumerate(values)]
    breadth = count * (count**2 - 1) / 12
    slope = sum([x * y for x, y in points]) / breadth
    residuals = [y - slope * x for x, y in points]
    squares = math.hypot(*residuals) ** 2 + count * _ROUNDING**2
    correlation = sum([a * b for a, b in pairwise(residuals)]) / squares
    # The residuals of a fitted line understate a correlation c by about (2 + 4 c) / count.
    correlation = min(max(correlation + (2 + 4 * correlation) / count, 0.0), _MOST_CORRELATION)
    inflation = (1 + correlation) / (1 - correlation)
    return slope / math.sqrt(squares / (count - 2) / breadth * inflation)


def _known(steps: list[Step], name: str) -> list[float]:
    return [step[name] for step in steps if name in step]


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan
