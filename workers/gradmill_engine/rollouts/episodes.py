"""The episodes of a buffer: their importance weights, and what they earned."""

import math
from dataclasses import dataclass

import numpy as np

from gradmill_engine.diagnostics.intervals import student_quantile
from gradmill_engine.rollouts import scan
from gradmill_engine.rollouts.advantages import defined, weigh
from gradmill_engine.rollouts.groups import Groups
from gradmill_engine.rollouts.scan import Pieces, is_time_major, running_sums
from gradmill_protocol.validation.steps import cleared
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.rollouts import WHOLE_EPISODE_BASELINES, Rollouts, last_live_steps


@dataclass(frozen=True)
class Weights:
    logs: Array
    """[N, T], or [N, 1] where every step has its whole episode's weight."""
    capped: bool

    @classmethod
    def of(cls, rollouts: Rollouts, log_probs: Array, behavior: Array) -> "Pieces[Weights]":
        """Both are 0 where a step is not live."""
        cap = math.log(rollouts.max_weight or math.inf)
        if rollouts.baseline == "vtrace":
            # A masked step's ratio stays 1, even under a lower cap.
            return cls(cleared(np.minimum(log_probs - behavior, cap), rollouts.live), True)
        if behavior.ndim == 1:
            logs = (log_probs.sum(1) - behavior)[:, None]
        elif rollouts.whole_episode_rewards or rollouts.baseline in WHOLE_EPISODE_BASELINES:
            logs = (log_probs - behavior).sum(1, keepdims=True)
        else:
            ended = rollouts.ends.ended if rollouts.ends else None
            logs = yield from running_sums(log_probs - behavior, ended)
        over = logs > cap
        if rollouts.live is not None:
            over = over & rollouts.live
        return cls(np.minimum(logs, cap), bool(over.any()))


class Episodes:
    """Those with a live step. An unfinished one counts, but has no return."""

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts
        rows, live, ends = np.arange(len(rollouts.rewards)), rollouts.live, rollouts.ends
        self.rows = rows if rollouts.lengths is None else rows[rollouts.lengths > 0]
        """The rows that hold one."""
        self.count, self.unfinished = len(self.rows), rows[:0]
        if ends is not None:
            finished = ends.ended[rows, last_live_steps(live)]
            self.unfinished = self.rows[~finished[self.rows]]
            self.count = int(np.count_nonzero(ends.ended)) + len(self.unfinished)

    def diagnostics(self, weights: Weights | None) -> Pieces[dict[str, float | None]]:
        rollouts = self._rollouts
        rewards = rollouts.rewards.reshape(len(rollouts.rewards), -1)
        whole = self._whole_episodes()
        returns = estimates = yield from self._totals(rewards, whole)
        magnitudes, numbers = None, None
        if whole is None and rewards.min() < 0 < rewards.max():
            magnitudes = yield from self._totals(np.abs(rewards), whole)
        if rollouts.groups.any():
            by_step = np.broadcast_to(rollouts.groups[:, None], rewards.shape)
            numbers = rollouts.groups[self.rows] if whole is None else _at(by_step, whole)
        groups = Groups(numbers, len(returns))
        mean_weight, effective = 1.0, float(self.count)
        if weights is not None and self.count:
            if rollouts.baseline == "vtrace":
                # Its weights belong to single steps, and cannot correct a return.
                logs = weights.logs if rollouts.live is None else weights.logs[rollouts.live]
                weights = None
            else:
                rewards = weigh(rewards, np.exp(weights.logs))
                estimates = yield from self._totals(rewards, whole)
                logs = self._final(weights.logs)
            relative = np.exp(logs - logs.max())
            mean_weight = np.exp(logs.max() + np.log(relative.mean()))
            effective = relative.sum() ** 2 / np.square(relative).sum()
        figures = {"return_variance": math.nan, "no_signal_share": 0.0}
        mean = interval = math.nan
        if len(returns):
            figures["no_signal_share"] = groups.all_equal(returns, magnitudes).mean()
            mean, variance, interval = _mean_with_interval(estimates, groups)
            if interval and len(returns) < self.count:
                # Short episodes fit into a buffer more often than long ones, which biases the mean.
                # The buffer's total reward per episode end has no such bias if the environments
                # are not synchronized, so the interval is widened to reach that figure too.
                ends = self.count - len(self.unfinished)
                interval += abs(rewards.sum(dtype=np.float64) / ends - mean)
            if weights is not None:
                # Weights average 1 over all episodes, so a shortfall belongs to those not seen.
                interval = math.hypot(interval, max(0, 1 - mean_weight) * np.abs(returns).max())
                variance = _mean_with_interval(returns, groups)[1]
            figures["return_variance"] = variance
        figures |= {
            "effective_sample_size": effective,
            "expected_return": mean,
            # Equal returns say nothing about how far the next may lie.
            "expected_return_interval": interval or math.nan,
            "mean_weight": mean_weight,
        }
        return {name: defined(figure) for name, figure in figures.items()}

    def _whole_episodes(self) -> Array | None:
        """Where rows hold several: the last steps of those that lie wholly in the buffer."""
        if (ends := self._rollouts.ends) is None:
            return None
        if ends.began_earlier is not None:
            rows = np.flatnonzero(ends.began_earlier)
        elif len(self.unfinished):
            # The buffer ends in mid-episode, so it may have begun in mid-episode too.
            rows = self.rows
        else:
            return ends.ended
        whole = ends.ended.copy(order="K")
        whole[rows, ends.ended.argmax(1)[rows]] = False
        return whole

    def _totals(self, values: Array, whole: Array | None) -> Pieces[Array]:
        if (ends := self._rollouts.ends) is None or whole is None:
            totals: Array = values.sum(1, dtype=np.float64)[self.rows]
            return totals
        if is_time_major(whole):
            return _at((yield from running_sums(values, ends.ended)), whole)
        # Where an episode's steps lie side by side, counting them into bins is twice as fast.
        height = max(1, scan.TILE_ELEMENTS // values.shape[1])
        blocks = [slice(top, top + height) for top in range(0, len(values), height)]
        return np.concatenate([_binned(values[b], ends.ended[b], whole[b]) for b in blocks])

    def _final(self, logs: Array) -> Array:
        if (ends := self._rollouts.ends) is None:
            return logs[:, -1].take(self.rows)
        return np.concatenate([_at(logs, ends.ended), logs[self.unfinished, -1]])


def _binned(values: Array, ended: Array, wanted: Array) -> Array:
    """The sums of the episodes whose last steps are `wanted`."""
    starts = np.ones(ended.shape, np.intp)
    starts[:, 1:] = ended[:, :-1]
    episodes = starts.reshape(-1).cumsum()
    return np.bincount(episodes, values.reshape(-1)).take(episodes.take(np.flatnonzero(wanted)))


def _at(values: Array, steps: Array) -> Array:
    """values[steps], in the order of memory. That indexing is slow when the steps are scattered."""
    if is_time_major(steps):
        values, steps = values.T, steps.T
    return values.take(np.flatnonzero(steps))


def _mean_with_interval(values: Array, groups: Groups) -> tuple[float, float, float]:
    """The mean, the sample variance, and half the width of a 95% interval for the mean.

    Episodes of one group share a prompt or a start, so the groups' own spread sets a second bound.
    Both allow for one more episode as far out as the farthest, since returns are often skewed.
    """
    count, group_count = len(values), len(groups.sizes)
    lowest, highest = float(values.min()), float(values.max())
    mean = min(max(float(values.mean()), lowest), highest)
    if count == 1:
        return mean, math.nan, math.nan
    reach = max(highest - mean, mean - lowest)
    if not reach:
        return mean, 0.0, 0.0
    scaled = values - mean
    scaled /= reach
    squares = float(np.einsum("i,i->", scaled, scaled)) / (count - 1)
    width = student_quantile(count - 1) * math.sqrt(squares * count + 1)
    if group_count > 1:
        between = np.square(groups.sum(scaled)).sum() * group_count / (group_count - 1)
        width = max(width, student_quantile(group_count - 1) * math.sqrt(between + 1))
    return mean, squares * reach * reach, width * reach / count
