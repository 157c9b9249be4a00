"""What a problem's rows and rewards showed, whichever estimator chose them."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray, as_tensor, dot_rows, sort_rows
from gradmill_engine.backend.hashing import hash_rows
from gradmill_engine.interface import Context, Feedback, Rows

ENOUGH_DISTINCT = 8

_NO_SAMPLE = torch.iinfo(torch.int64).max
# Hashing this many rows usually finds enough distinct ones, and spares hashing the rest.
_LEADING_ROWS = 2 * ENOUGH_DISTINCT
_MANY_VALUES = 4096


@dataclass(slots=True)
class WeightedMean:
    """The weighted sum of rewards that estimates the expected reward. Arrays are [B]."""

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


@dataclass(slots=True)
class Observations:
    """For the B problems of a chunk, and merged over their chunks."""

    backend: Backend
    mean: WeightedMean
    lowest: BackendArray
    highest: BackendArray
    samples: BackendArray | int
    """Hashes [B, N] of samples, or for all problems a number that are known to be distinct."""
    terms: Tensor | None = None
    """[B, T + 1]: the weighted sum of each term over the answered rows, and then their weight."""
    distinct_samples: BackendArray | None = None
    """[B], where that is known in place of `samples`."""

    @classmethod
    def of(cls, rows: Rows, feedback: Feedback, context: Context) -> Self:
        backend, layout = context.distribution.backend, context.distribution.layout
        low = high = values = backend.view(feedback.rewards)
        xp = backend.xp
        live = None if rows.live is None else backend.view(rows.live)
        if live is not None:
            low, high = xp.where(live, values, math.inf), xp.where(live, values, -math.inf)
        # Real-valued rows never repeat.
        samples: BackendArray | int = values.shape[1]
        if rows.samples is not None and layout.discrete:
            binary = layout.family.is_bit
            samples = _identify(
                rows.samples, live if rows.points is None else None, binary, backend
            )
        weights = backend.view(rows.weights) if isinstance(rows.weights, Tensor) else rows.weights
        mean = WeightedMean.of(
            values, weights, _rows_in_a_group(context, values.shape[1]), context.plan.shared_rows
        )
        terms = None
        if feedback.terms is not None:
            answered = (
                ~feedback.terms[..., 0].isnan() * torch.ones_like(feedback.rewards) * rows.weights
            )
            totals = (answered[:, None] @ feedback.terms.nan_to_num())[:, 0]
            terms = torch.cat([totals, answered.sum(1, keepdim=True)], 1)
        return cls(backend, mean, xp.amin(low, 1), xp.amax(high, 1), samples, terms)

    @classmethod
    def without_rows(cls, expected: Tensor, backend: Backend) -> Self:
        """For an answer in closed form."""
        value = backend.view(expected)
        mean = WeightedMean(value, 1.0, 0 * value, 1, 0 * value, 1)
        return cls(backend, mean, value, value, ENOUGH_DISTINCT)

    def merge(self, later: Self) -> Self:
        backend, xp = self.backend, self.backend.xp
        samples: BackendArray | int
        if isinstance(self.samples, int) or isinstance(later.samples, int):
            samples = sum(n for n in (self.samples, later.samples) if isinstance(n, int))
        else:
            samples = backend.view(
                _a_few_distinct(as_tensor(xp.concatenate([self.samples, later.samples], 1)))
            )
        return type(self)(
            backend,
            self.mean.merge(later.mean),
            xp.minimum(self.lowest, later.lowest),
            xp.maximum(self.highest, later.highest),
            samples,
            None if self.terms is None or later.terms is None else self.terms + later.terms,
        )

    def largest_deviation(self) -> BackendArray:
        """How far a reward was seen to lie from the mean."""
        mean = self.mean.value.clip(self.lowest, self.highest)
        return self.backend.xp.maximum(self.highest - mean, mean - self.lowest)

    def distinct(self) -> BackendArray | int:
        """How many different samples were seen: right up to ENOUGH_DISTINCT."""
        if self.distinct_samples is not None:
            return self.distinct_samples
        return self.samples if isinstance(self.samples, int) else _count_distinct(self.samples)


def _rows_in_a_group(context: Context, rows: int) -> int:
    """Replicates are independent of one another. Where there is just one, its rows stand in."""
    plan = context.plan
    whole = plan.replicates > 1 and rows == plan.shared_rows + context.replicates * plan.rows
    return plan.rows if whole else 1


def _identify(
    samples: Tensor, live: BackendArray | None, binary: bool, backend: Backend
) -> BackendArray | int:
    """A collision of hashes is rare, and only makes the status more cautious."""

    def hashes(rows: slice) -> BackendArray:
        found = hash_rows(samples[:, rows], backend, bits=binary)
        return found if live is None else backend.xp.where(live[:, rows], found, _NO_SAMPLE)

    # Only on a CPU: looking at the outcome would make CUDA wait.
    tries_leading = backend.on_host and samples.numel() >= _MANY_VALUES
    if tries_leading and _count_distinct(hashes(slice(_LEADING_ROWS))).min() >= ENOUGH_DISTINCT:
        return ENOUGH_DISTINCT
    return hashes(slice(None))


def _count_distinct(hashes: BackendArray) -> BackendArray:
    ordered = sort_rows(hashes)
    return (ordered[:, 1:] != ordered[:, :-1]).sum(1) + (ordered[:, -1] < _NO_SAMPLE)


def _a_few_distinct(hashes: Tensor) -> Tensor:
    ordered = hashes.sort(dim=1).values
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], _NO_SAMPLE)
    return ordered.topk(min(ENOUGH_DISTINCT, ordered.shape[1]), largest=False).values
