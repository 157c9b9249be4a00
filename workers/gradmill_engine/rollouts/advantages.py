"""The advantages of each baseline, the critic's targets, and normalising over the live steps.

For logged actions, `weights[n, t]` is the product of the probability ratios up to step t. It weighs
that step's reward, and its baseline too: only then does the baseline's term have mean 0. For
V-trace it is step t's own ratio.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gradmill_engine.rollouts.groups import (
    ROUNDING,
    Groups,
    best_of_k,
    compare_episodes,
    leave_one_out,
)
from gradmill_engine.rollouts.scan import Pieces, Tile, ToGo, tiles_of
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.rollouts import Critic, Rollouts, last_live_steps


class Advantages(NamedTuple):
    """Both are [N, T], or [N, 1] when the rewards are [N]. They are 0 where a step is not live."""

    advantages: Array
    returns: Array


def weigh(values: Array, weights: Array) -> Array:
    """An infinite weight leaves 0 as it is."""
    return np.where(values == 0, 0.0, values * weights)


def find_advantages(
    rollouts: Rollouts, compared: Array, weights: Array | None, floats: DTypeLike
) -> Pieces[Advantages]:
    """`compared` lists the rows that take part in a group's baseline."""
    rewards, baseline = rollouts.rewards, rollouts.baseline
    if rewards.ndim == 1:
        returns = rewards.astype(np.float64)
        advantages = _of_episodes(rollouts, compared, returns, np.abs(returns), weights)
        return Advantages(advantages, returns[:, None])
    if weights is not None:
        weights = np.broadcast_to(weights, rewards.shape)
    if rollouts.critic is not None and weights is not None and baseline == "vtrace":
        return (yield from _vtrace(rollouts, rollouts.critic, weights))
    if rollouts.critic is not None:
        return (yield from _gae(rollouts, rollouts.critic, weights, floats))
    if baseline != "none" and weights is None and (final := _final_rewards(rollouts)) is not None:
        column = _of_episodes(rollouts, compared, final, np.abs(final), None)
        spread = partial(on_live_steps, live=rollouts.live, shape=rewards.shape, floats=floats)
        return Advantages(spread(column), spread(final[:, None]))
    returns, first = yield from _to_go(
        rollouts, rewards, np.float64 if baseline == "rloo" else floats
    )
    if baseline not in ("none", "rloo"):
        magnitudes = np.abs(first)
        if rewards.min() < 0 < rewards.max():
            _, magnitudes = yield from _to_go(rollouts, np.abs(rewards), np.float32)
        column = _of_episodes(rollouts, compared, first, magnitudes, weights)
        return Advantages(on_live_steps(column, rollouts.live, rewards.shape, floats), returns)
    advantages = returns
    if baseline == "rloo":
        live, lengths = rollouts.live, rollouts.lengths
        advantages = yield from leave_one_out(returns, live, lengths, rollouts.groups, compared)
    if weights is not None and rollouts.whole_episode_rewards:
        advantages = weigh(advantages, weights)
    elif weights is not None:
        weighted, _ = yield from _to_go(rollouts, weigh(rewards, weights), np.float64)
        advantages = weighted - weigh(returns - advantages, weights)
        if baseline == "rloo":
            advantages[np.setdiff1d(np.arange(len(rewards)), compared)] = 0
    return Advantages(advantages, returns)


def _final_rewards(rollouts: Rollouts) -> Array | None:
    """Each row's last reward, if that is the reward-to-go of all its steps, as for a completion."""
    rewards, live = rollouts.rewards, rollouts.live
    if rollouts.gamma != 1:
        return None
    last: Array = rewards[np.arange(len(rewards)), last_live_steps(live)]
    only = np.count_nonzero(rewards != 0) == np.count_nonzero(last)
    return last.astype(np.float64) if only else None


def on_live_steps(
    column: Array, live: Array | None, shape: tuple[int, ...], floats: DTypeLike
) -> Array:
    """Give each live step its episode's value."""
    column = column.astype(floats)
    if live is None:
        return np.broadcast_to(column, shape).copy()
    # Adding 0 turns a masked step's -0 into 0.
    spread: Array = live * column
    return np.add(spread, 0, out=spread)


def _of_episodes(
    rollouts: Rollouts, compared: Array, returns: Array, magnitudes: Array, weights: Array | None
) -> Array:
    advantages = returns.copy()
    if rollouts.baseline != "none":
        groups = Groups(rollouts.groups[compared], len(compared))
        returns, magnitudes = returns[compared], magnitudes[compared]
        found = (
            best_of_k(groups, returns, rollouts.k)
            if rollouts.baseline == "best_of_k"
            else compare_episodes(rollouts.baseline, groups, returns, magnitudes, rollouts.epsilon)
        )
        if rollouts.normalize:
            # Returns that differ only by rounding get 0, or normalizing would magnify the noise.
            found[groups.of_episodes(groups.all_equal(returns, magnitudes))] = 0
        advantages[:] = 0
        advantages[compared] = found
    column = advantages[:, None] + 0.0
    return column if weights is None else weigh(column, weights[:, -1:])


def _discounts(rollouts: Rollouts, tile: Tile, discount: float) -> Array | float:
    live, ends = rollouts.live, rollouts.ends
    if live is None:
        return discount if ends is None else ~ends.ended[tile] * discount
    if ends is None and discount == 1:
        return discount
    discounts: Array = (live[tile] if ends is None else live[tile] ^ ends.ended[tile]) * discount
    discounts += ~live[tile]
    return discounts


def _store(values: Array, into: Array, tile: Tile, live: Array | None) -> None:
    if live is not None:
        values *= live[tile]
    # Adding 0 turns a masked step's -0 into 0.
    np.add(values, 0.0, out=into[tile], casting="same_kind")


def _to_go(rollouts: Rollouts, rewards: Array, floats: DTypeLike) -> Pieces[tuple[Array, Array]]:
    """The discounted reward-to-go, and in float64 that of each row's first live step."""
    returns, to_go = np.empty_like(rewards, floats), ToGo(np.zeros(len(rewards)))
    for tile in tiles_of(rewards):
        discounts = _discounts(rollouts, tile, rollouts.gamma)
        sums = to_go(tile, rewards[tile].astype(np.float64), discounts)
        _store(sums, returns, tile, rollouts.live)
        yield
    return returns, to_go.latest


def _gae(
    rollouts: Rollouts, critic: Critic, weights: Array | None, floats: DTypeLike
) -> Pieces[Advantages]:
    rewards, live = rollouts.rewards, rollouts.live
    advantages, returns = np.empty_like(rewards, floats), np.empty_like(rewards, floats)
    plain, errors = _Gae(rollouts, critic, critic.decay), _Gae(rollouts, critic, 0.0)
    weighted = ToGo(np.zeros(len(rewards)))
    for tile in tiles_of(rewards):
        values = critic.values[tile].astype(np.float64)
        found = unweighted = plain(tile, values)
        if weights is not None:
            discounts = _discounts(rollouts, tile, rollouts.gamma * critic.decay)
            terms = errors(tile, values) * (True if live is None else live[tile])
            found = weighted(tile, weigh(terms, weights[tile]), discounts)
        _store(np.add(values, unweighted, out=values), returns, tile, live)
        _store(found, advantages, tile, live)
        yield
    return Advantages(advantages, returns)


def _vtrace(rollouts: Rollouts, critic: Critic, ratios: Array) -> Pieces[Advantages]:
    """Espeholt et al. (2018), arXiv:1802.01561, with one cap for both ρ and c.

    A target is v = V + ρ δ + γ λ ρ (v' - V'), and an advantage ρ (r + γ v' - V). Below λ = 1, that
    v' is λ v' + (1 - λ) V', so that ratios of 1 give GAE.
    """
    rewards, live = rollouts.rewards, rollouts.live
    advantages, returns = np.empty_like(rewards, float), np.empty_like(rewards, float)
    errors, gains, chained = _Gae(rollouts, critic, 0.0), ToGo(np.zeros(len(rewards))), None
    if critic.next_values is not None:
        # The next target rests on the next step's value, from which `next_values` may differ.
        last = critic.next_values[np.arange(len(rewards)), last_live_steps(live)]
        chained = _Gae(rollouts, Critic(critic.values, 0.0, last_values=last), 0.0)
    for tile in tiles_of(rewards):
        values = critic.values[tile].astype(np.float64)
        traces = _discounts(rollouts, tile, rollouts.gamma * critic.decay) * ratios[tile]
        deltas = errors(tile, values) * (True if live is None else live[tile])
        found = gains(tile, deltas * ratios[tile], traces)
        _store(values + found, returns, tile, live)
        if chained is not None:
            shares = _discounts(rollouts, tile, critic.decay) * ratios[tile]
            found += shares * (chained(tile, values) - deltas)
        _store(found, advantages, tile, live)
        yield
    return Advantages(advantages, returns)


class _Gae:
    """The advantages of one tile after another, in one scan. A decay of 0 gives TD errors."""

    def __init__(self, rollouts: Rollouts, critic: Critic, decay: float) -> None:
        self._rollouts, self._next_values, self._decay = rollouts, critic.next_values, decay
        last = np.zeros(len(critic.values)) if critic.last_values is None else critic.last_values
        self._to_go = ToGo(last)

    def __call__(self, tile: Tile, values: Array) -> Array:
        rollouts, live, decay = self._rollouts, self._rollouts.live, self._decay
        rewards = rollouts.rewards[tile].astype(np.float64)
        discounts = _discounts(rollouts, tile, rollouts.gamma * decay)
        if self._next_values is not None:
            errors = self._errors(tile, rewards, values, self._next_values[tile].astype(np.float64))
            return self._to_go(tile, errors, discounts)
        # A step's advantage is its TD error, with value + decay x advantage in place of the next
        # live step's value. That sum is itself a discounted sum, which passes over masked steps.
        terms = rewards - values
        terms *= decay
        terms += values
        if live is not None:
            terms *= live[tile]
        following = np.empty_like(terms)
        following[:, -1] = self._to_go.latest[tile[0]]
        following[:, :-1] = self._to_go(tile, terms, discounts)[:, 1:]
        return self._errors(tile, rewards, values, following)

    def _errors(self, tile: Tile, rewards: Array, values: Array, following: Array) -> Array:
        """It writes to `following`."""
        live, ends = self._rollouts.live, self._rollouts.ends
        following *= self._rollouts.gamma
        if ends is not None:
            goes_on = ~ends.ended[tile]
            following *= goes_on if ends.truncated is None else goes_on | ends.truncated[tile]
        following += rewards
        following -= values
        if live is not None:
            following *= live[tile]
        return following


def moments_of(values: Array, counts: Array | None) -> tuple[float, float]:
    """The mean and the sample variance, which is NaN with fewer than two steps. `counts` says how
    many live steps each of `values` [N, T] stands for: by default 1."""
    total = values.size
    if counts is not None:
        total = int(np.count_nonzero(counts) if counts.dtype == bool else counts.sum())
    # Entries that are not live are 0 already.
    weighted = values if counts is None or counts.dtype == bool else values * counts
    mean, squares = float(weighted.sum(dtype=np.float64)) / max(total, 1), 0.0
    for tile in tiles_of(values):
        deviations = np.subtract(values[tile], mean, dtype=np.float64)
        counted = deviations if counts is None else deviations * counts[tile]
        squares += float(np.einsum("ij,ij->", deviations, counted))
    return mean, squares / (total - 1) if total > 1 else math.nan


def normalized(values: Array, counts: Array | None) -> Array:
    """Values that are all equal, but for rounding, become 0."""
    # Scaled first, so that no square underflows or overflows.
    values = np.divide(values, max(values.max(), -values.min()) or 1.0, dtype=np.float64)
    mean, variance = moments_of(values, counts)
    if not math.sqrt(variance) > ROUNDING / 4 * abs(mean):
        return np.zeros_like(values)
    values -= mean
    values /= math.sqrt(variance)
    if counts is not None:
        values *= counts != 0
    values += 0.0
    return values


def defined(figure: float) -> float | None:
    return float(figure) if math.isfinite(figure) else None
