"""Rows of categorical variables. Nothing here builds rows x variables x categories numbers."""

import itertools
import math
from collections.abc import Iterator
from copy import copy
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray, as_tensor, dot_rows
from gradmill_engine.distributions import Categorical
from gradmill_engine.surrogates.designs.base import Design, Events
from gradmill_engine.surrogates.kernels import Distances, balance_deviation, interactions

# The most logits that are worked on at once.
_LOGITS = 2**20
# The most comparisons that are held at once. A GPU takes all rows, and at least so many variables.
_AT_ONCE = 2**20
_LEAST_DEPTH_ON_A_GPU = 32
# So many differences can be counted in a byte.
_MOST_COUNTED = 254


class CategoryDesign(Design):
    def __init__(self, policy: Categorical, samples: Tensor, neighbours: bool) -> None:
        self._policy, self._neighbours, self.backend = policy, neighbours, policy.backend
        _, self.variables, self.categories = policy.probs.shape
        dtypes = torch.uint8, torch.int16, torch.int32
        dtype = next(dtype for dtype in dtypes if self.categories - 1 <= torch.iinfo(dtype).max)
        # [B, D, N] each: in the fewest bytes, for comparing, and in int64, for indexing.
        self._columns = samples.mT.to(dtype).contiguous()
        self._drawn = self._columns.long()
        self._balance = _balance(policy, self._drawn)

    def take(self, rows: slice) -> Self:
        part = copy(self)
        part._columns, part._drawn = self._columns[..., rows], self._drawn[..., rows]
        part._balance = self._balance[:, rows]
        return part

    def distances(self, others: Self) -> Distances:
        backend, sizes = self.backend, (self.variables, self.categories)
        counts = count_differences(self._columns, others._columns, self._neighbours, backend)
        in_pairs = counts[1] if self._neighbours else None
        return Distances(backend, counts[0], in_pairs, self._balance, others._balance, *sizes)

    def expectation(self, duals: BackendArray) -> tuple[BackendArray, BackendArray]:
        variables, categories, backend = self.variables, self.categories, self.backend
        probs, stretch = backend.view(self._policy.probs), categories / (categories - 1)
        agree = backend.view(self._policy.probs.gather(2, self._drawn))
        m = agree * stretch
        m -= stretch - 1
        powers = m * m
        one, two = m.sum(1), powers.sum(1)
        powers *= m
        value, constant, linear, quadratic = interactions(duals, one, two, powers.sum(1), variables)

        by_row = m * (stretch * quadratic)[:, None]
        by_row += (stretch * linear)[:, None]
        by_row *= m
        by_row += (stretch * constant)[:, None]
        if self._neighbours and variables > 1:
            linked = agree * (duals[:, 3:4] / (variables - 1))
            value += dot_rows(linked[:, 1:], agree[:, :-1])
            by_row[:, 1:] += linked[:, :-1]
            by_row[:, :-1] += linked[:, 1:]

        strength = dot_rows(duals[:, 4], self._balance) / balance_deviation(variables, categories)
        # In place from here on: a table of logits may take hundreds of megabytes.
        slopes = probs.sum(1)[:, None] - probs
        value += strength * (dot_rows(slopes, probs) / 2 - math.comb(variables, 2) / categories)
        slopes *= strength[:, None, None]
        table = as_tensor(slopes).scatter_add_(2, self._drawn, as_tensor(by_row))
        # Taking off the mode's slope first keeps its entry from cancelling when p is nearly 1.
        table -= table.gather(2, self._policy.mode[..., None])
        slopes -= (slopes[:, :, None] @ probs[..., None])[..., 0]
        slopes *= probs
        return value, slopes

    def events(self, weights: BackendArray) -> Iterator[Events]:
        (problems, kinds, rows), view = weights.shape, self.backend.view
        step = max(1, self.backend.at_once(_LOGITS) // (problems * self.categories))
        by_variable = as_tensor(weights[:, :, None])
        for start in range(0, self.variables, step):
            part = slice(start, start + step)
            probs, mode = self._policy.probs[:, part], self._policy.mode[:, part, None]
            shape = (problems, kinds, probs.shape[1], rows)
            # The chances come last, as one more kind.
            totals = probs.new_zeros(problems, kinds + 1, probs.shape[1], self.categories)
            totals.scatter_add_(
                3, self._drawn[:, None, part].expand(shape), by_variable.expand(shape)
            )
            totals[:, -1] = probs
            modes = mode[:, None].expand(-1, kinds + 1, -1, -1)
            totals.scatter_(3, modes, totals.scatter_(3, modes, 0.0).sum(3, keepdim=True))
            sign, sums = torch.ones_like(probs).scatter_(2, mode, -1.0), view(totals)
            yield Events(part, view(sign), sums[:, -1], sums[:, :-1])

    def score_products(self, rows: BackendArray) -> BackendArray:
        backend, probs = self.backend, self.backend.view(self._policy.probs)
        agreement = backend.view(self._policy.probs.gather(2, self._drawn)).sum(1)
        mine = (self.variables + dot_rows(probs, probs))[:, None] - backend.pick(agreement, rows)
        picked = self._columns.gather(2, as_tensor(rows[:, None]).expand(-1, self.variables, -1))
        differing = backend.view(count_differences(picked, self._columns, False, backend))[0]
        return mine[..., None] - agreement[:, None] - differing

    def first_variable(self) -> Tensor:
        return self._drawn[:, 0]

    def spread(self) -> BackendArray:
        probs = self.backend.view(self._policy.probs)
        return 1 + (1 - dot_rows(probs, probs)) / self.variables


def _balance(policy: Categorical, drawn: Tensor) -> BackendArray:
    (problems, variables, rows), categories = drawn.shape, policy.probs.shape[2]
    backend, pairs = policy.backend, math.comb(variables, 2)
    if categories <= 4 * variables:
        counts = policy.probs.new_zeros(problems, categories, rows)
        counts.scatter_add_(1, drawn, counts.new_ones(()).expand(drawn.shape))
        equal = (backend.view(counts.square_()).sum(1) - variables) / 2
    else:
        ordered = drawn.mT.contiguous().sort(dim=2).values
        equal = pairs - backend.view(torch.searchsorted(ordered, ordered).sum(2).double())
    return (equal - pairs / categories) / balance_deviation(variables, categories)


def count_differences(mine: Tensor, theirs: Tensor, neighbours: bool, backend: Backend) -> Tensor:
    """[1 + neighbours, B, N, M] in float32, for columns of integers [B, D, N] and [B, D, M]: on how
    many variables two rows differ, and on how many pairs of a variable and the next."""
    (problems, variables, rows), others = mine.shape, theirs.shape[2]
    room, depth, pairs = _AT_ONCE, min(variables, _MOST_COUNTED), problems * rows * others
    if not backend.on_host:
        room = max(backend.at_once(room), _LEAST_DEPTH_ON_A_GPU * pairs)
        depth = min(depth, room // pairs)
    some_rows = min(max(1, room // (depth * others)), rows)
    some_problems = min(max(1, room // (depth * others * rows)), problems)
    result = mine.new_empty(1 + neighbours, problems, rows, others, dtype=torch.float32)
    scratch = mine.new_empty(some_problems * (depth + 1) * some_rows * others)
    totals = backend.view(result)
    for problem, row, first in itertools.product(
        range(0, problems, some_problems), range(0, rows, some_rows), range(0, variables, depth)
    ):
        # The last variable's neighbour is compared too.
        block = slice(problem, problem + some_problems), slice(first, first + depth + 1)
        left, right = mine[*block, row : row + some_rows, None], theirs[*block, None]
        # Comparing into integers is vectorised, and ten times as fast as into booleans.
        place = scratch[: left.numel() * others].view(*left.shape[:3], others)
        differs = backend.view(torch.ne(left, right, out=place))
        kinds = [differs[:, :depth], *([differs[:, 1:] | differs[:, :-1]] if neighbours else [])]
        for total, kind in zip(totals[:, block[0], row : row + some_rows], kinds, strict=True):
            counts = kind.sum(1, dtype=kind.dtype)
            total[...] = total + counts if first else counts
    return result
