"""The rows and steps of a buffer, and which of its steps are live."""

from dataclasses import dataclass

import numpy as np

from gradmill_protocol.validation.steps import fits, shaped
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, naming, read_finite, refuse_any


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
