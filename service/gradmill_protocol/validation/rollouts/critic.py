"""The critic's values, in each of the forms that `gae` and `vtrace` take."""

from dataclasses import replace

import numpy as np

from gradmill_protocol.validation.rollouts.grid import Grid
from gradmill_protocol.validation.steps import finite, fits
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array, is_finite, naming
from gradmill_protocol.work.rollouts import Critic, Ends, last_live_steps

_VALUES = "baseline.values"
# The corner of a buffer that is searched for a sign of swapped axes, and the least evidence.
_CORNER = 16
_LEAST_DISTINCT_MATCHES = 6


def read_critic(
    sent: dict[str, Array],
    decay: float,
    grid: Grid,
    live: Array | None,
    lengths: Array | None,
    ends: Ends | None,
) -> Critic:
    """`live` is as sent, and `lengths` is the request's own."""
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
