"""Rows of categorical variables. Nothing here builds rows x variables x categories numbers."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import Categorical
from gradmill_engine.distributions.base import Quantity
from gradmill_engine.surrogates.designs.base import Design, Events, take_rows
from gradmill_engine.surrogates.kernels import Distances, interaction_parts

# The most bytes of comparisons between rows, and the most logits, that are worked on at once.
# A GPU takes more, because it needs fewer calls more than it needs a warm cache.
_COMPARISONS = {"cpu": 2**21}
_COMPARISONS_ON_A_GPU = 2**28
_LOGITS = 2**20
# So many matches can be counted in a byte.
_MOST_COUNTED = 254


class CategoryDesign(Design):
    def __init__(self, policy: Categorical, samples: Tensor) -> None:
        self._policy, self._samples = policy, samples
        _, self.variables, self.categories = policy.probs.shape

    def take(self, rows: slice | Tensor) -> Self:
        return type(self)(self._policy, take_rows(self._samples, rows))

    def distances(self, others: Self, *, neighbours: bool) -> Distances:
        differing = _count_differences(self._columns, others._columns)
        in_pairs = None
        if neighbours:
            in_pairs = _count_differences(self._paired_columns, others._paired_columns)
        sizes = self.variables, self.categories
        return Distances(differing, in_pairs, self._balance, others._balance, *sizes)

    def expectation(self, duals: Tensor, *, neighbours: bool) -> Quantity:
        variables, categories, probs = self.variables, self.categories, self._policy.probs
        agree = probs.gather(2, self._samples.mT)
        m = (categories * agree - 1) / (categories - 1)
        squares = m.square()
        one, two, three = (power.sum(1) for power in (m, squares, m * squares))
        parts = interaction_parts(one, two, three, variables)
        value = (parts * duals[:, :3].transpose(0, 1)).sum((0, 2))

        singles, pairs, triples = (
            duals[:, order]
            * (categories / (categories - 1) / max(math.comb(variables, order + 1), 1))
            for order in range(3)
        )
        leading = singles + pairs * one + triples * (one.square() - two) / 2
        by_row = torch.addcmul(leading[:, None], m, -(pairs + triples * one)[:, None])
        by_row.addcmul_(squares, triples[:, None])
        if neighbours and variables > 1:
            beside = pad(agree, (0, 0, 1, 1))
            linked = (beside[:, :-2] + beside[:, 2:]) * (duals[:, 3:4] / (variables - 1))
            value += (linked * agree).sum((1, 2)) / 2
            by_row += linked

        strength = (duals[:, 4] * self._balance).sum(1) / self._balance_deviation
        # In place from here on: a table of logits may take hundreds of megabytes.
        slopes = probs.sum(1, keepdim=True) - probs
        equal_pairs = _inner(slopes.flatten(1), probs.flatten(1)) / 2
        value += strength * (equal_pairs - math.comb(variables, 2) / categories)
        slopes.mul_(strength[:, None, None]).scatter_add_(2, self._samples.mT, by_row)
        # Taking off the mode's slope first keeps its entry from cancelling when p is nearly 1.
        slopes -= slopes.gather(2, self._policy.mode[..., None])
        slopes -= _inner(slopes, probs)[..., None]
        return Quantity(value, slopes.mul_(probs))

    def events(self, weights: Tensor) -> Iterator[Events]:
        problems, kinds, rows = weights.shape
        step = max(1, _LOGITS // (problems * self.categories))
        for start in range(0, self.variables, step):
            part = slice(start, start + step)
            probs, mode = self._policy.probs[:, part], self._policy.mode[:, part, None]
            shape = (problems, kinds, probs.shape[1], rows)
            totals = probs.new_zeros(*shape[:3], self.categories)
            drawn = self._samples.mT[:, None, part].expand(shape)
            totals.scatter_add_(3, drawn, weights[:, :, None].expand(shape))
            yield Events(
                part,
                torch.ones_like(probs).scatter_(2, mode, -1.0),
                _others_at(mode, probs.clone()),
                _others_at(mode[:, None].expand(-1, kinds, -1, -1), totals),
            )

    def score_products(self, others: Self) -> Tensor:
        probs = self._policy.probs
        mine, theirs = (probs.gather(2, each._samples.mT).sum(1) for each in (self, others))
        common = self.variables + _inner(probs.flatten(1), probs.flatten(1))[:, None]
        differing = _count_differences(self._columns, others._columns)
        return (common - mine)[..., None] - theirs[:, None] - differing

    def first_variable(self) -> Tensor:
        return self._samples[..., 0]

    def spread(self) -> Tensor:
        probs = self._policy.probs.flatten(1)
        return 1 + (1 - _inner(probs, probs)) / self.variables

    @cached_property
    def _columns(self) -> Tensor:
        return _narrowed(self._samples.mT, self.categories)

    @cached_property
    def _paired_columns(self) -> Tensor:
        """Each variable and the next, as one variable."""
        columns = self._samples.mT
        return _narrowed(columns[:, 1:] * self.categories + columns[:, :-1], self.categories**2)

    @cached_property
    def _balance(self) -> Tensor:
        samples, variables = self._samples, self.variables
        pairs = math.comb(variables, 2)
        if self.categories <= 4 * variables:
            counts = samples.new_zeros(*samples.shape[:2], self.categories)
            counts.scatter_add_(2, samples, samples.new_ones(()).expand(samples.shape))
            equal = (counts.square_().sum(2) - variables).double() / 2
        else:
            ordered = samples.contiguous().sort(dim=2).values
            equal = pairs - torch.searchsorted(ordered, ordered).sum(2).double()
        return (equal - pairs / self.categories) / self._balance_deviation

    @property
    def _balance_deviation(self) -> float:
        pairs = max(math.comb(self.variables, 2), 1)
        return math.sqrt(pairs * (self.categories - 1)) / self.categories


def _narrowed(columns: Tensor, values: int) -> Tensor:
    dtypes = (torch.uint8, torch.int16, torch.int32, torch.int64)
    dtype = next(dtype for dtype in dtypes if values - 1 <= torch.iinfo(dtype).max)
    return columns.to(dtype).contiguous()


def _count_differences(mine: Tensor, theirs: Tensor) -> Tensor:
    """[B, N, M] in float32, for columns [B, D, N] and [B, D, M]."""
    problems, variables, rows = mine.shape
    shape = (problems, rows, theirs.shape[2])
    room = _COMPARISONS.get(mine.device.type, _COMPARISONS_ON_A_GPU)
    step = max(1, min(room // math.prod(shape), variables, _MOST_COUNTED))
    # Comparing into integers is vectorised, and ten times as fast as into booleans.
    differs, total = mine.new_empty(step, *shape), mine.new_zeros((), dtype=torch.float32)
    mine, theirs = mine.transpose(0, 1)[..., None], theirs.transpose(0, 1)[:, :, None]
    for block in zip(mine.split(_MOST_COUNTED), theirs.split(_MOST_COUNTED), strict=True):
        counts = mine.new_zeros(shape)
        for left, right in zip(*(each.split(step) for each in block), strict=True):
            part = torch.ne(left, right, out=differs[: len(left)])
            counts += part[0] if len(part) == 1 else part.sum(0, dtype=counts.dtype)
        total = counts.float() if total.ndim == 0 else total.add_(counts)
    return total


def _inner(first: Tensor, second: Tensor) -> Tensor:
    """Along the last axis. For long ones, without a temporary of their size."""
    if first.numel() <= _LOGITS:
        return (first * second).sum(-1)
    return (first[..., None, :] @ second[..., None])[..., 0, 0]


def _others_at(mode: Tensor, table: Tensor) -> Tensor:
    """Replace the mode's entry by the sum of the others, in place."""
    table.scatter_(-1, mode, 0.0)
    return table.scatter_(-1, mode, table.sum(-1, keepdim=True))
