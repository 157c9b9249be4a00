"""Ridge regressions with a free intercept, each as the matrix M from rewards to residuals.

With the kernel in units of its penalty, A = (kernel + I)⁻¹, u = A1 and s = Σu:

    M = A − uuᵀ / s

My is both the residuals and the weight of each row's kernel in the fitted function. Row i's error
under the fit that leaves it out is (My)_i / M_ii, so no refit is needed.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Smoother(ABC):
    """C regressions on the same N rows."""

    diagonal: Tensor
    """[B, C, N], of M."""
    volume: Tensor
    """[B, C]: log det(kernel + I) + log s, the price of flexibility in a marginal likelihood."""

    @abstractmethod
    def residuals(self, targets: Tensor) -> Tensor:
        """M targets, for targets [B, C or 1, V, N]: [B, C, V, N] in float64."""

    def columns(self, regressions: Tensor, rows: Tensor) -> Tensor:
        """[B, V, N]: the columns `rows` [B, V] of M, in one regression [B] of each problem."""
        picks = self.diagonal.new_zeros(*rows.shape, self.diagonal.shape[2])
        picks.scatter_(2, rows[..., None], 1.0)
        return _one_each(self.residuals(picks[:, None]), regressions)


class KernelSmoother(Smoother):
    def __init__(self, root: Tensor, has_intercept: tuple[bool, ...] | None = None) -> None:
        """`root` [B, C, N, N] is the inverse Cholesky factor of kernel + I. With `has_intercept`,
        C is 1, and that one kernel gives a regression for each entry."""
        self._root, self._shape = root.flatten(0, 1), root.shape[:2]
        ones = self._root.sum(2)[:, None]
        norm = torch.linalg.vector_norm(ones, dim=2, keepdim=True)
        level = torch.bmm(ones / norm, self._root).unflatten(0, self._shape).double()
        log_norm = norm.view(self._shape).log()
        if has_intercept is not None:
            kept = root.new_tensor(has_intercept)
            level, log_norm = level * kept[:, None, None], log_norm * kept
        self._level = level
        self.diagonal = root.square().sum(2) - level[:, :, 0].square()
        pivots = root.diagonal(dim1=2, dim2=3).log().sum(2, dtype=torch.float64)
        self.volume = 2 * (log_norm - pivots)

    def residuals(self, targets: Tensor) -> Tensor:
        problems, count = self._shape
        rows, root = targets.shape[3], self._root
        flat = targets.to(root.dtype).expand(-1, max(count, targets.shape[1]), -1, -1)
        solved = torch.bmm(torch.bmm(flat.reshape(problems * count, -1, rows), root.mT), root)
        offsets = (targets * self._level).sum(3, keepdim=True)
        return torch.addcmul(solved.view(flat.shape), offsets, self._level, value=-1)

    def columns(self, regressions: Tensor, rows: Tensor) -> Tensor:
        root = _one_each(self._root.unflatten(0, self._shape), regressions)
        level = _one_each(self._level, regressions)
        picked = root.gather(2, rows[:, None].expand(-1, root.shape[1], -1))
        at_rows = level.mT.gather(1, rows[..., None])
        return torch.addcmul(torch.bmm(picked.mT, root), at_rows, level, value=-1)


class GroupSmoother(Smoother):
    """For one variable: each category's mean reward, shrunk towards the mean of all. Its cost is
    linear in the rows, whatever the number of categories."""

    def __init__(self, categories: Tensor, variances: Tensor) -> None:
        """`variances` [B, C] is that of a category's effect, in units of the noise's."""
        categories = categories.contiguous()
        ordered = categories.sort(dim=1).values
        self._groups = torch.searchsorted(ordered, categories)
        sizes = (torch.searchsorted(ordered, categories, right=True) - self._groups)[:, None]
        ones = 1 / (1 + sizes * variances[..., None])
        self._pooling = ones * variances[..., None]
        weight = ones.sum(2, keepdim=True)
        self._level = ones * weight.rsqrt()
        self.diagonal = 1 - self._pooling - self._level.square()
        self.volume = weight[..., 0].log() - (ones.log() / sizes).sum(2)

    def residuals(self, targets: Tensor) -> Tensor:
        groups, level = self._groups[:, None, None].expand(targets.shape), self._level[:, :, None]
        totals = torch.zeros_like(targets).scatter_add_(3, groups, targets).gather(3, groups)
        solved = targets - self._pooling[:, :, None] * totals
        return solved - (targets * level).sum(3, keepdim=True) * level


class MeanSmoother(Smoother):
    """The intercept alone."""

    def __init__(self, rewards: Tensor) -> None:
        problems, rows = rewards.shape
        self.diagonal = rewards.new_full((problems, 1, rows), 1 - 1 / rows)
        self.volume = rewards.new_full((problems, 1), math.log(rows))

    def residuals(self, targets: Tensor) -> Tensor:
        return targets - targets.mean(3, keepdim=True)


def _one_each(table: Tensor, regressions: Tensor) -> Tensor:
    """[B, ...], of a table [B, C or 1, ...]."""
    if table.shape[1] == 1:
        return table[:, 0]
    starts = torch.arange(len(table), device=table.device) * table.shape[1]
    return table.flatten(0, 1).index_select(0, starts + regressions)
