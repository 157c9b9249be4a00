"""A study's definition, and its rows as they stood at one moment."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from gradmill_protocol.studies.variables import Variable
from gradmill_protocol.wire.tensors import Array


class Definition(Struct, frozen=True, dict=True):
    sizes: tuple[int, ...]
    deterministic: bool
    ordered: tuple[bool, ...]
    variables: tuple[Variable, ...] = ()
    """Empty for a study that speaks only in indices."""
    minimize: bool = False

    @property
    def has_range(self) -> bool:
        return not all(variable.values for variable in self.variables)

    @cached_property
    def row_bytes(self) -> int:
        """About the most that one row takes in a reply."""
        values = (max(map(len, map(str, v.values)), default=24) for v in self.variables)
        return 4 * len(self.sizes) + sum(values) + sum(len(v.name) for v in self.variables)

    @property
    def sign(self) -> int:
        """What turns a reward as it is sent into one to maximise, and back."""
        return -1 if self.minimize else 1

    @property
    def dtype(self) -> type[np.uint8] | type[np.int32]:
        return np.uint8 if max(self.sizes) <= 256 else np.int32

    def bytes_of(self, rows: int) -> int:
        """What this many new rows take in the store."""
        rows = min(rows, math.prod(self.sizes)) if self.deterministic else rows
        return rows * (len(self.sizes) * np.dtype(self.dtype).itemsize + 8)

    def keys(self, samples: Array) -> list[bytes]:
        """Equal samples, and only those, have equal keys."""
        rows = np.ascontiguousarray(samples, self.dtype)
        keys: list[bytes] = rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0].tolist()
        return keys

    def coordinates_at(self, samples: Array) -> Array:
        """[rows, variables]: of the grid's values at `samples`."""
        return np.stack(
            [v.coordinates_at(samples[:, at]) for at, v in enumerate(self.variables)], 1
        )

    def rows_document(self, samples: Array, coordinates: Array | None = None) -> dict[str, Any]:
        """`samples`, and `settings` if the variables have names. By default they are the grid's."""
        document: dict[str, Any] = {"samples": samples.astype(np.int32)}
        if self.variables:
            coordinates = self.coordinates_at(samples) if coordinates is None else coordinates
            columns = [v.values_at(coordinates[:, at]) for at, v in enumerate(self.variables)]
            names = [variable.name for variable in self.variables]
            document["settings"] = [
                dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)
            ]
        return document


class Totals(NamedTuple):
    """For each outcome, over the rows that did not fail."""

    counts: Array
    means: Array
    """NaN where the count is 0."""
    squares: Array
    """The sum of squared differences from the mean."""


class Best(NamedTuple):
    sample: Array
    reward: float
    interval: float | None


@dataclass(frozen=True)
class StudyRows:
    """Rows in the order of adding. An outcome is a distinct sample, which rows may share."""

    definition: Definition
    index: Mapping[bytes, int]
    """From an outcome's key to its place. It may also hold outcomes that came later."""
    outcomes: Array
    """[outcomes, variables]."""
    outcome_of: Array
    """[rows]: indices into `outcomes`."""
    rewards: Array
    """[rows]: NaN for a row that failed or was replaced. Higher is better, also with `minimize`."""
    suggested_at: Array
    """[rows]: how many rows the study had when `suggest` chose this one, or -1 if it did not."""
    coordinates: Array
    """[rows, named variables]: the settings as they were sent, which may lie off the grid."""
    replaced: Array
    """The rows that a later one has replaced. They count neither as rewards nor as failures."""

    def __len__(self) -> int:
        return len(self.rewards)

    def first(self, count: int) -> "StudyRows":
        """The study's first `count` rows."""
        outcome_of = self.outcome_of[:count]
        outcomes = self.outcomes[: outcome_of.max(initial=-1) + 1]
        columns = self.rewards[:count], self.suggested_at[:count], self.coordinates[:count]
        replaced = self.replaced[self.replaced < count]
        return StudyRows(self.definition, self.index, outcomes, outcome_of, *columns, replaced)

    def find(self, samples: Array) -> Array:
        """The place of each sample among the outcomes, or -1."""
        places = np.array([self.index.get(key, -1) for key in self.definition.keys(samples)], int)
        return np.where(places < len(self.outcomes), places, -1)

    def highest(self) -> Best | None:
        """The first row with the highest reward, which is the best if there is no noise."""
        if np.isnan(self.rewards).all():
            return None
        row = np.nanargmax(self.rewards)
        return Best(self.outcomes[self.outcome_of[row]], float(self.rewards[row]), 0.0)

    def document_of(self, best: Best | None) -> dict[str, Any] | None:
        """The best row as a reply shows it."""
        if best is None:
            return None
        document = best._asdict()
        document |= {"sample": best.sample.tolist(), "reward": self.definition.sign * best.reward}
        if self.definition.variables:
            # Several settings may share the best point of the grid.
            rows = np.flatnonzero(self.outcome_of == self.find(best.sample[None]))
            coordinates = self.coordinates[rows[np.nanargmax(self.rewards[rows])], None]
            shown = self.definition.rows_document(best.sample[None], coordinates)
            document["settings"] = shown["settings"][0]
        return document

    @cached_property
    def tries(self) -> Array:
        """[outcomes]: how many rows each has, failed ones included."""
        return np.bincount(np.delete(self.outcome_of, self.replaced), minlength=len(self.outcomes))

    @cached_property
    def totals(self) -> Totals:
        paid = ~np.isnan(self.rewards)
        outcome, rewards, size = self.outcome_of[paid], self.rewards[paid], len(self.outcomes)
        counts = np.bincount(outcome, minlength=size)
        sums = np.bincount(outcome, rewards, size)
        means = np.divide(sums, counts, out=np.full(size, np.nan), where=counts > 0)
        return Totals(counts, means, np.bincount(outcome, (rewards - means[outcome]) ** 2, size))
