"""The weighted sum of rewards that estimates the expected reward, and its variance."""

from dataclasses import dataclass
from typing import Self

from gradmill_engine.backend.arrays import BackendArray, dot_rows


@dataclass(slots=True)
class WeightedMean:
    """Arrays are [B]."""

    value: BackendArray
    weight: BackendArray | float
    """The sum of the rows' weights: 1, once all chunks are merged."""
    squares: BackendArray
    """The weighted sum of squared deviations of the rewards, which ends as their variance."""
    rows: int
    group_squares: BackendArray
    """The sum of squared deviations of the groups' terms in `value`."""
    groups: int

    @classmethod
    def of(
        cls, rewards: BackendArray, weights: BackendArray | float, group: int, shared_rows: int
    ) -> Self:
        """After any shared rows, each `group` rows in turn are independent of the others."""
        problems, rows = rewards.shape
        value = (rewards * weights).sum(1)
        weight = weights * rows if isinstance(weights, float | int) else weights.sum(1)
        centred = rewards - (value / weight)[:, None]
        weighted = centred * weights
        terms = weighted[:, shared_rows:]
        if group > 1:
            terms = terms.reshape(problems, -1, group).sum(2)
        squares, group_squares = dot_rows(weighted, centred), dot_rows(terms, terms)
        return cls(value, weight, squares, rows - shared_rows, group_squares, terms.shape[1])

    def merge(self, later: Self) -> Self:
        weight, groups = self.weight + later.weight, self.groups + later.groups
        row_gap = later.value / later.weight - self.value / self.weight
        group_gap = later.value / later.groups - self.value / self.groups
        between_rows = row_gap * row_gap * (self.weight * later.weight / weight)
        between_groups = group_gap * group_gap * (self.groups * later.groups / groups)
        return type(self)(
            self.value + later.value,
            weight,
            self.squares + later.squares + between_rows,
            self.rows + later.rows,
            self.group_squares + later.group_squares + between_groups,
            groups,
        )

    def variance(self) -> BackendArray:
        return self.group_squares * (self.groups / max(self.groups - 1, 1))
