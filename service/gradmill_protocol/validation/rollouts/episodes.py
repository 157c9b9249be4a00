"""A buffer's episodes: where they end, which lack a reward, and the groups that compare them."""

from collections import defaultdict
from itertools import count

import numpy as np

from gradmill_protocol.validation.labels import read_labels
from gradmill_protocol.validation.rollouts.grid import Grid
from gradmill_protocol.validation.steps import as_flags, cleared
from gradmill_protocol.wire.errors import InvalidRequest, quoted
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, is_finite, refuse_any, require_finite
from gradmill_protocol.work.estimates import OnMissing
from gradmill_protocol.work.rollouts import (
    GROUP_BASELINES,
    WHOLE_EPISODE_BASELINES,
    Ends,
    last_live_steps,
)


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
