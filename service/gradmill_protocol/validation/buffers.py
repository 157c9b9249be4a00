"""The parts of a buffer of rollouts: its rows and steps, its episodes, and the critic's values."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from gradmill_protocol.validation.labels import read_labels
from gradmill_protocol.validation.steps import as_flags, cleared, finite, fits, shaped
from gradmill_protocol.wire.errors import InvalidRequest, quoted
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import (
    Array,
    is_finite,
    naming,
    read_finite,
    refuse_any,
    require_finite,
)
from gradmill_protocol.work.estimates import OnMissing
from gradmill_protocol.work.rollouts import (
    GROUP_BASELINES,
    WHOLE_EPISODE_BASELINES,
    Critic,
    Ends,
    last_live_steps,
)

_VALUES = "baseline.values"
# The corner of a buffer that is searched for a sign of swapped axes, and the least evidence.
_CORNER = 16
_LEAST_DISTINCT_MATCHES = 6


@dataclass(frozen=True)
class Grid:
    rows: int
    steps: int
    time_major: bool
    several_episodes: bool
    one_axis: bool = False
    """Sent without the axis that has length 1: one row of steps, or episodes of one step."""

    @property
    def shape(self) -> tuple[int, ...]:
        """As it is sent."""
        if self.one_axis:
            return (self.rows * self.steps,)
        return (self.steps, self.rows) if self.time_major else (self.rows, self.steps)

    @property
    def row_noun(self) -> str:
        return "row" if self.several_episodes else "episode"

    @property
    def first_noun(self) -> str:
        """What the first axis counts, as it is sent."""
        counts_steps = self.several_episodes if self.one_axis else self.time_major
        return "step" if counts_steps else self.row_noun

    def by_row(self, sent: Array) -> Array:
        """A view of it as [rows, steps]."""
        if sent.ndim == 1:
            return sent.reshape(self.rows, -1)
        return sent.T if self.time_major else sent

    def as_sent(self, by_row: Array) -> Array:
        return (by_row.T if self.time_major else by_row).reshape(self.shape)

    def per_step(self, array: Array, field: str) -> Array:
        reason = "one for each step"
        if not fits(array, self.shape) and fits(array, self.shape[::-1]):
            reason += f", with time on axis {int(not self.time_major)} (see `time_major`)"
        return shaped(array, self.shape, field, reason)

    def per_row(self, array: Array, field: str) -> Array:
        reason = f"one for each {self.row_noun}"
        if not self.time_major and self.steps > 1 and fits(array, (self.steps,)):
            reason += ". If axis 0 of the buffer is time, set `time_major`"
        # A buffer's last step, sliced along time, keeps that axis in front.
        array = array[0] if array.ndim > 1 and fits(array, (1, self.rows)) else array
        return shaped(array, (self.rows,), field, reason)

    def name_step(self, index: int) -> str:
        """`index` counts the steps in the order that they were sent."""
        if self.one_axis:
            return f"{self.first_noun} {index}"
        row, step = divmod(index, self.rows)[::-1] if self.time_major else divmod(index, self.steps)
        return f"{self.row_noun} {row}, step {step}"

    def first_steps(self, lengths: Array) -> Array:
        """True at the first `lengths` steps of each row, as sent."""
        steps, lengths = np.arange(self.steps, dtype=np.int32), lengths.astype(np.int32)
        if self.time_major:
            return (steps[:, None] < lengths).reshape(self.shape)
        return (steps < lengths[:, None]).reshape(self.shape)


@naming("episode", ["lengths"])
def read_lengths(value: object, limits: Limits) -> Array:
    lengths = np.atleast_1d(read_finite(value, "lengths", limits))
    faults = (lengths < 0) | (lengths >= 2**31) | (lengths % 1 != 0)
    refuse_any(faults, lengths, "lengths", ". Send a whole number of steps.")
    return lengths.astype(np.int64)


@naming("episode", ["lengths"])
def check_lengths(lengths: Array, grid: Grid) -> Array:
    lengths = grid.per_row(lengths, "lengths")
    why = f", but the time axis (axis {int(not grid.time_major)}) has only {grid.steps}."
    refuse_any(lengths > grid.steps, lengths, "lengths", why)
    return lengths


def read_ends(
    sent: dict[str, Array], grid: Grid, live: Array | None, unpadded: Array | None
) -> Ends:
    """`unpadded` marks the steps within `lengths`. It and `live` are as sent.

    A masked step's flags count. An agent may be out of play when its team's episode ends, and an
    environment that spends a step on its reset marks that step as the start.
    """

    def flags(field: str) -> Array:
        if field not in sent:
            return grid.by_row(np.zeros(grid.shape, bool))
        marked = as_flags(grid.per_step(sent[field], field), live, field)
        return grid.by_row(marked if unpadded is None else marked & unpadded)

    live_by_row, flagged = None if live is None else grid.by_row(live), None
    if "terminated" in sent or "truncated" in sent:
        terminated = flags("terminated")
        flagged = _on_live_steps(terminated, flags("truncated") & ~terminated, live_by_row)
        if "episode_starts" not in sent:
            return flagged
    starts = flags("episode_starts")
    ended = np.zeros_like(starts)
    ended[:, :-1] = starts[:, 1:]
    if (last := sent.get("last_dones")) is not None:
        ended[:, -1] = as_flags(grid.per_row(last, "last_dones"), None, "last_dones")
    ended = _on_live_steps(ended, np.zeros_like(ended), live_by_row).ended
    if flagged is None:
        return Ends(ended, began_earlier=~starts[:, 0])
    if last is None:
        last_steps = np.arange(grid.rows), last_live_steps(live_by_row)
        ended[last_steps] |= flagged.ended[last_steps]
    if (faults := grid.as_sent(ended != flagged.ended)).any():
        raise InvalidRequest(
            "`episode_starts` and `last_dones` disagree with `terminated` and `truncated` on "
            f"whether an episode ends at {grid.name_step(int(faults.argmax()))}. A start is the "
            "step after an end. Correct them, or send either pair alone."
        )
    return Ends(ended, flagged.truncated, ~starts[:, 0])


def _on_live_steps(terminated: Array, truncated: Array, live: Array | None) -> Ends:
    """An end at a masked step belongs to the live step before it, unless that has one already."""
    ended = terminated | truncated
    if live is not None and (ended & ~live).any():
        # In reverse, so that of several ends that move to one step the first is written last.
        rows, steps = (indices[::-1] for indices in np.nonzero(ended & ~live))
        live_steps = np.where(live, np.arange(live.shape[1], dtype=np.int32), -1)
        before = np.maximum.accumulate(live_steps, axis=1)[rows, steps]
        moves = (before >= 0) & ~ended[rows, before]
        places = rows[moves], before[moves]
        ended[places], truncated[places] = True, truncated[rows, steps][moves]
        ended, truncated = ended & live, truncated & live
    return Ends(ended, truncated if truncated.any() else None)


def ends_within(ends: Ends, live: Array) -> Ends:
    """After episodes have been dropped."""
    truncated = None if ends.truncated is None else ends.truncated & live
    began_earlier = ends.began_earlier
    if began_earlier is not None:
        began_earlier = began_earlier & live[np.arange(len(live)), ends.ended.argmax(1)]
    any_truncated = truncated is not None and truncated.any()
    return Ends(ends.ended & live, truncated if any_truncated else None, began_earlier)


def check_nothing_is_lost(rewards: Array, masked: Array, live: Array, grid: Grid) -> None:
    if not (faults := masked & (rewards != 0)).any():
        return
    # Trainers mask a whole completion to leave it out, and its score stays where it was.
    played = grid.by_row(live).any(1, keepdims=True)
    faults = grid.as_sent(grid.by_row(faults & ~np.isnan(rewards)) & played)
    hint = "Pay it at a live step, or send one reward for each episode."
    why = f", but `mask` cuts that step out, so the reward would be lost. {hint}"
    refuse_any(faults, rewards, "rewards", why)


def settle_missing(
    rewards: Array, live: Array | None, grid: Grid, ends: Ends | None, on_missing: OnMissing
) -> tuple[Array, Array | None, int]:
    """The rewards, finite and 0 where not live; `live` without the episodes that were dropped; and
    how many had a null. Both arrays have the shape of `grid`."""
    if is_finite(rewards):
        return rewards if live is None else rewards * live, live, 0
    rewards = cleared(rewards, live)
    if not (nulls := np.isnan(rewards)).any():
        return require_finite(rewards, "rewards"), live, 0
    if on_missing == "refuse":
        hint = '. Send a number, or set `on_missing` to "drop" or to the reward of a failure.'
        refuse_any(nulls, rewards, "rewards", hint)
    # Each step gets the number of its episode, from how many of its row ended before it.
    ended = np.zeros((1, grid.steps), bool) if ends is None else ends.ended
    episodes = np.arange(grid.rows)[:, None] * grid.steps + (ended.cumsum(1, np.int32) - ended)
    failed = np.zeros(grid.rows * grid.steps, bool)
    failed[episodes[grid.by_row(nulls)]] = True
    if isinstance(on_missing, str):
        live = ~grid.as_sent(failed[episodes]) & (True if live is None else live)
        rewards = cleared(rewards, live)
    else:
        wider = abs(on_missing) > float(np.finfo(rewards.dtype).max)
        rewards = np.where(nulls, np.float64(on_missing) if wider else on_missing, rewards)
    return require_finite(rewards, "rewards"), live, int(failed.sum())


def read_groups(
    value: object, baseline: str, k: int, limits: Limits, may_be_left_out: Array
) -> Array:
    """A baseline that compares episodes needs more than `k` in each group."""
    if value is None and baseline in WHOLE_EPISODE_BASELINES:
        raise InvalidRequest(
            f"The {baseline} baseline needs `groups`: one label for each episode. Flatten rewards "
            "of [prompts, completions], and label each with its prompt."
        )
    numbers: dict[str, int] = defaultdict(count().__next__)
    groups = np.zeros(len(may_be_left_out), np.int64)
    if value is not None:
        labels = read_labels(value, "groups", len(groups), "episode", limits)
        groups[:] = list(map(numbers.__getitem__, labels))
    sizes = np.bincount(groups)
    if baseline in GROUP_BASELINES and (short := (sizes <= k)[groups] & ~may_be_left_out).any():
        group = groups[short.argmax()]
        name = f"Group {quoted(list(numbers)[group])}" if numbers else "The only group"
        has = "one episode" if sizes[group] == 1 else f"{sizes[group]} episodes"
        raise InvalidRequest(
            f"{name} has {has}, but the {baseline} baseline compares episodes within a group. "
            f'Send at least {k + 1}, or use "baseline": "none" or "on_missing": "drop".'
        )
    return groups


def read_critic(
    sent: dict[str, Array],
    decay: float,
    grid: Grid,
    live: Array | None,
    lengths: Array | None,
    ends: Ends | None,
) -> Critic:
    """In any form that `gae` and `vtrace` take. `live` is as sent, and `lengths` the request's."""
    if "next_values" not in sent and ends and ends.truncated is not None:
        place = grid.name_step(int(grid.as_sent(ends.truncated).argmax()))
        raise InvalidRequest(
            f"The episode at {place} is truncated, so send `next_values`: the critic's value "
            "of what each step led to, which there is the observation before the reset."
        )
    if "last_values" in sent and "next_values" in sent:
        raise InvalidRequest("baseline: Send `last_values` or `next_values`, not both.")
    if "last_values" in sent or "next_values" in sent:
        values = grid.per_step(sent["values"], _VALUES)
        field, last_values = "baseline.last_values", sent.get("last_values")
    else:
        field, (values, last_values) = _VALUES, _split_off_bootstrap(sent["values"], grid, lengths)
    values = grid.by_row(finite(values, live, _VALUES))
    if last_values is None:
        next_values = _read_next_values(sent["next_values"], grid, live, ends)
        if not grid.time_major and ends is not None:
            _check_time_axis(values, next_values, ends.ended)
        return Critic(values, decay, next_values=next_values)
    if "last_values" in sent and last_values.size == 1:
        last_values = np.full(grid.rows, last_values.item())
    last_values = grid.per_row(last_values, field)
    if not is_finite(last_values):
        needed = _goes_on(None if live is None else grid.by_row(live), ends, grid)
        with naming(grid.row_noun, [field := f"{field}'s bootstrap"]):
            last_values = finite(last_values, needed, field)
    return Critic(values, decay, last_values=last_values)


def check_not_one_trajectory(critic: Critic, gamma: float) -> None:
    """Tensors of one axis are episodes of one step, which seldom need a discount or a bootstrap."""
    if gamma < 1 or critic.last_values is None or critic.last_values.any():
        raise InvalidRequest(
            "`rewards` and `values` have one axis, which could count steps or episodes. For the "
            "steps of one environment, send them as [1, steps], or add `terminated`. For episodes "
            "of one step, send them as [episodes, 1]."
        )


def _split_off_bootstrap(values: Array, grid: Grid, lengths: Array | None) -> tuple[Array, Array]:
    longer = replace(grid, steps=grid.steps + 1, one_axis=grid.one_axis and grid.several_episodes)
    if not fits(values, longer.shape):
        raise InvalidRequest(
            f"{_VALUES} has shape {list(values.shape)}. With one value for each step, "
            f"{list(grid.shape)}, add the bootstrap as `last_values` or `next_values`. "
            f"Axis {int(not grid.time_major)} is read as time; `time_major` makes it axis 0, as in "
            "a buffer of [steps, environments]."
        )
    by_row = longer.by_row(values.reshape(longer.shape))
    bootstraps = by_row[np.arange(grid.rows), -1 if lengths is None else lengths]
    return grid.as_sent(by_row[:, :-1]), bootstraps


def _read_next_values(sent: Array, grid: Grid, live: Array | None, ends: Ends | None) -> Array:
    field = "baseline.next_values"
    next_values = grid.per_step(sent, field)
    if not is_finite(next_values):
        if ends is not None:
            goes_on = ~ends.ended if ends.truncated is None else ~ends.ended | ends.truncated
            live = grid.as_sent(goes_on) & (True if live is None else live)
        next_values = finite(next_values, live, field)
    return grid.by_row(next_values)


def _goes_on(live: Array | None, ends: Ends | None, grid: Grid) -> Array:
    """[N]: whether a row's last live step bootstraps."""
    rows = np.arange(grid.rows)
    last = last_live_steps(live)
    goes_on: Array = np.ones(grid.rows, bool) if live is None else live[rows, last]
    return goes_on if ends is None else goes_on & ~ends.ended[rows, last]


def _check_time_axis(values: Array, next_values: Array, ended: Array) -> None:
    """With `next_values` every shape fits either way round, but the numbers show which is time."""
    values, next_values, ended = (a[:_CORNER, :_CORNER] for a in (values, next_values, ended))

    def follow_each_other(now: Array, then: Array, ends: Array) -> bool:
        now, then = now[1:][~ends[:-1]], then[:-1][~ends[:-1]]
        return np.allclose(now, then, 1e-6, 0) and len(set(now)) >= _LEAST_DISTINCT_MATCHES

    if follow_each_other(values, next_values, ended) and not follow_each_other(
        values.T, next_values.T, ended.T
    ):
        raise InvalidRequest(
            "`next_values` repeats `values` one place further along axis 0, so that axis is time. "
            "Set `time_major`."
        )
