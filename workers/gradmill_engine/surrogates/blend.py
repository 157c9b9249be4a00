"""Regressions averaged so that no row affects its own prediction.

Each row weighs the candidates by their marginal likelihood on the other rows, which needs no
refit. So choosing among them adds no bias.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import TINY, Backend, BackendArray, as_tensor, squares_by_column

# Bayes' rule would have 2. No candidate is the true model, so softer weights have less error.
TEMPERATURE = 4.0
# A smaller share of a sum is taken to be rounding.
_ROUNDING = 1e-13
_NO_SHARE = 1e-20


class Smoother(ABC):
    """C ridge regressions on the same N rows, each as the matrix M from rewards to residuals.

    With a free intercept, the kernel in units of its penalty, A = (kernel + I)⁻¹, u = A1, s = Σu:

        M = A − uuᵀ / s

    My is both the residuals and the weight of each row's kernel in the fitted function. Row i's
    error under the fit that leaves it out is (My)_i / M_ii, so no refit is needed.
    """

    backend: Backend
    diagonal: BackendArray
    """[B, C, N]: the diagonal of M."""
    log_determinant: BackendArray
    """[B, C]: log det(kernel + I) + log s, the marginal likelihood's complexity term."""

    @abstractmethod
    def residuals(self, targets: BackendArray) -> BackendArray:
        """M targets, for targets [B, C or 1, V, N]: [B, C, V, N] in float64."""

    def columns(self, regressions: BackendArray, rows: BackendArray) -> BackendArray:
        """[B, V, N]: the columns `rows` [B, V] of M, in one regression [B] of each problem."""
        backend = self.backend
        picks = rows[:, None, :, None] == backend.arange(self.diagonal.shape[2])
        return self._one_each(self.residuals(backend.astype(picks, "float64")), regressions)

    def _one_each(self, table: BackendArray, regressions: BackendArray) -> BackendArray:
        """[B, ...], of a table [B, C or 1, ...]."""
        return table[:, 0] if table.shape[1] == 1 else self.backend.pick(table, regressions)


class KernelSmoother(Smoother):
    def __init__(
        self, root: Tensor, backend: Backend, has_intercept: tuple[bool, ...] | None = None
    ) -> None:
        """`root` [B, C, N, N] is the inverse Cholesky factor of kernel + I. With `has_intercept`,
        C is 1, and that one kernel gives a regression for each entry."""
        self.backend, self._root, xp = backend, backend.view(root), backend.xp
        ones = backend.view(root.sum(3))[:, :, None]
        squared_norm = (ones * ones).sum(3)
        level = backend.astype((ones / xp.sqrt(squared_norm[..., None])) @ self._root, "float64")
        for_intercept = backend.astype(xp.log(squared_norm[..., 0]), "float64")
        if has_intercept is not None:
            kept = backend.from_host(np.array(has_intercept, float))
            level, for_intercept = level * kept[:, None, None], for_intercept * kept
        self._level = level
        self.diagonal = squares_by_column(self._root) - (level * level)[:, :, 0]
        pivots = backend.astype(xp.log(self._root.diagonal(0, 2, 3)), "float64")
        self.log_determinant = for_intercept - 2 * pivots.sum(2)

    def residuals(self, targets: BackendArray) -> BackendArray:
        root, level = self._root, self._level
        solved = self.backend.xp.asarray(targets, dtype=root.dtype) @ root.mT @ root
        return solved - (targets @ level.mT) * level

    def columns(self, regressions: BackendArray, rows: BackendArray) -> BackendArray:
        root, level = (self._one_each(each, regressions) for each in (self._root, self._level))
        pick = self.backend.pick
        return pick(root.mT, rows) @ root - pick(level.mT, rows) * level


class GroupSmoother(Smoother):
    """For one variable: each category's mean reward, shrunk towards the mean of all. Its cost is
    linear in the rows, whatever the number of categories."""

    def __init__(self, categories: Tensor, variances: BackendArray, backend: Backend) -> None:
        """`variances` [B, C] is that of a category's effect, in units of the noise's."""
        self.backend, xp, categories = backend, backend.xp, categories.contiguous()
        ordered = categories.sort(dim=1).values
        self._groups = torch.searchsorted(ordered, categories)
        ends = torch.searchsorted(ordered, categories, right=True)
        sizes = backend.view(ends - self._groups)[:, None]
        ones = 1 / (1 + sizes * variances[..., None])
        self._pooling = ones * variances[..., None]
        weight = ones.sum(2)
        self._level = ones / xp.sqrt(weight[..., None])
        self.diagonal = 1 - self._pooling - self._level * self._level
        self.log_determinant = xp.log(weight) - (xp.log(ones) / sizes).sum(2)

    def residuals(self, targets: BackendArray) -> BackendArray:
        values, level = as_tensor(targets), self._level[:, :, None]
        groups = self._groups[:, None, None].expand(values.shape)
        totals = torch.zeros_like(values).scatter_add_(3, groups, values).gather(3, groups)
        solved = targets - self._pooling[:, :, None] * self.backend.view(totals)
        solved -= (targets @ level.mT) * level
        return solved


class MeanSmoother(Smoother):
    """The intercept alone."""

    def __init__(self, problems: int, rows: int, backend: Backend) -> None:
        self.backend = backend
        self.diagonal = backend.full((problems, 1, rows), 1 - 1 / rows)
        self.log_determinant = backend.full((problems, 1), math.log(rows))

    def residuals(self, targets: BackendArray) -> BackendArray:
        return targets - targets.sum(3)[..., None] / targets.shape[3]


class Candidates:
    """C regressions of one kind, with each row left out in turn. Figures are [B, C, N]."""

    def __init__(
        self,
        smoother: Smoother,
        targets: BackendArray,
        score_offsets: BackendArray | float,
        has_intercept: Sequence[bool],
    ) -> None:
        """`targets` is [B, C or 1, N]. An offset is added to −2 log likelihood; an infinite one
        keeps a candidate from predicting a row."""
        self.smoother, self.targets = smoother, targets
        backend, xp = smoother.backend, smoother.backend.xp
        self.diagonal = smoother.diagonal.clip(_ROUNDING, None)
        residuals = smoother.residuals(targets[:, :, None])[:, :, 0]
        errors, whole = residuals / self.diagonal, (targets * residuals).sum(2)[..., None]
        self.misfits = xp.maximum(whole - residuals * errors, abs(whole) * _ROUNDING + TINY)
        freedom, constant = _likelihood_terms(targets.shape[2], tuple(has_intercept), backend)
        scores = xp.log(self.diagonal) + xp.log(self.misfits) * freedom
        scores += smoother.log_determinant[..., None] + constant + score_offsets
        # A fit that overflowed, or whose factorisation failed, gets no weight.
        self.scores = backend.finite_or(scores, math.inf)
        """−2 log marginal likelihood."""
        self.errors = backend.finite_or(errors, 0.0)


@lru_cache
def _likelihood_terms(
    rows: int, has_intercept: tuple[bool, ...], backend: Backend
) -> tuple[BackendArray, ...]:
    """[C, 1] each: the degrees of freedom without one row, and the constant that is left once the
    scale of the rewards is integrated out, under a prior uniform in its logarithm."""
    freedoms = [rows - 1 - each for each in has_intercept]
    constants = [n * math.log(math.pi) - 2 * math.lgamma(max(n, 1) / 2) for n in freedoms]
    return tuple(backend.from_host(np.array([freedoms, constants])[..., None]))


class Blend:
    """The surrogate h is the average, with the weights `omitted` [B, N], of the blends that each
    leave out one row."""

    def __init__(self, groups: Sequence[Candidates], omitted: BackendArray) -> None:
        self._backend = groups[0].smoother.backend
        ends = accumulate((group.errors.shape[1] for group in groups), initial=0)
        self._groups = list(zip(groups, pairwise(ends), strict=True))
        join = self._backend.xp.concatenate
        self._errors = join([group.errors for group in groups], 1)
        self._scores = join([group.scores for group in groups], 1)
        weights = self._weigh(self._scores)
        weighted = weights * self._errors
        self._replaced = weighted * omitted[:, None]
        self.held_out = weighted.sum(1)
        """[B, N]: each reward, less what the other rows predict for it."""
        self.shares = (weights @ omitted[..., None])[..., 0]
        """[B, all C]: each candidate's weight in h."""

    def residuals(self) -> BackendArray:
        """[B, all C, N]: the residuals of each candidate's part of h, which are also its duals."""
        backend = self._backend
        parts, largest = backend.zeros(self._errors.shape), backend.xp.amax(self.shares, 0).tolist()
        for group, (first, end) in self._groups:
            if max(largest[first:end]) >= _NO_SHARE:
                # A fit without row i is the fit in which its reward is replaced by its prediction.
                own = slice(first, end)
                targets = self.shares[:, own, None] * group.targets - self._replaced[:, own]
                parts[:, own] = group.smoother.residuals(targets[:, :, None])[:, :, 0]
        return backend.finite_or(parts, 0.0)

    def held_out_among(self, candidates: slice) -> BackendArray:
        """What `held_out` would be if there were no other candidates."""
        return (self._weigh(self._scores[:, candidates]) * self._errors[:, candidates]).sum(1)

    def leverage(self) -> BackendArray:
        """[B, N]: the weight of each reward in its own fitted value, in the leading candidate."""
        return 1 - self._leading_diagonal

    def mutual_dependence(self, rows: BackendArray) -> BackendArray:
        """[B, V, N] for rows [B, V]: Δ_ij Δ_ji in the leading candidate, where Δ_ij is the change
        in row i's held-out error when row j is left out as well."""
        backend, leaders, diagonal = self._backend, self._leaders, self._leading_diagonal
        shared, leading = backend.zeros((*rows.shape, diagonal.shape[1])), set(leaders.tolist())
        for group, (first, end) in self._groups:
            if leading.intersection(range(first, end)):
                columns = group.smoother.columns((leaders - first) % (end - first), rows)
                shared = backend.xp.where(leaders[:, None, None] >= first, columns, shared)
        errors = backend.pick(self._errors, leaders)
        my_error, their_error = backend.pick(errors, rows)[..., None], errors[:, None]
        on_me = shared / backend.pick(diagonal, rows)[..., None]
        on_them = shared / diagonal[:, None]
        both = on_me * on_them
        both[backend.places(rows)[0], backend.arange(rows.shape[1]), rows] = 0.0
        products = (on_them * my_error - their_error) * (on_me * their_error - my_error)
        return products * both / (1 - both).clip(_ROUNDING, None) ** 2

    def _weigh(self, scores: BackendArray) -> BackendArray:
        xp = self._backend.xp
        odds = xp.exp((xp.amin(scores, 1)[:, None] - scores) / TEMPERATURE)
        return odds / odds.sum(1)[:, None]

    @cached_property
    def _leaders(self) -> BackendArray:
        """[B]: each problem's candidate with the largest share."""
        return self.shares.argmax(1)

    @cached_property
    def _leading_diagonal(self) -> BackendArray:
        diagonals = self._backend.xp.concatenate([group.diagonal for group, _ in self._groups], 1)
        return self._backend.pick(diagonals, self._leaders)
