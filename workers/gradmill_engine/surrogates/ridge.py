"""Ridge regressions averaged so that no row has a say in its own prediction.

A row's held-out error needs no refit, and neither does each candidate's marginal likelihood
without that row, which sets the candidate's weight for it. So choosing among candidates adds no
bias. C counts the candidates of one family, and M the columns of its basis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

_TINY = 1e-300
# A row that a candidate interpolates keeps about this share of its reward, through rounding.
_LEAST_SLACK = 1e-14


class Fit(NamedTuple):
    """What the gradient needs from a surrogate h."""

    held_out: Tensor
    """[B, N]: each reward, less what the other rows predict for it."""
    residuals: Tensor
    """[B, N]: f − h."""
    slopes: Tensor | None = None
    """[B, D, K]: the derivatives of E[h] by the probabilities. None when h is constant."""
    leaders: Sequence[tuple["Family", Tensor]] = ()
    """Each family under its best penalty alone, and its weight [B] in h."""


def fit_constant(rewards: Tensor, omitted: Tensor) -> Fit:
    others_mean = (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
    return Fit(rewards - others_mean, rewards - (omitted * others_mean).sum(1, keepdim=True))


@dataclass(slots=True)
class Family:
    """One kernel, U diag(spectrum) Uᵀ, under several penalties."""

    basis: Tensor
    """[B, N, M]."""
    spectrum: Tensor
    """[B, M]."""
    targets: Tensor
    """[B, N]."""
    penalties: Tensor
    """[B, C]."""
    has_intercept: bool = True
    handicap: Tensor | float = 0.0
    """[B, 1, 1]: −2 log of the prior weight of each candidate."""
    least_misfit: Tensor | float = _TINY
    """[B, 1, 1]: a smaller sum of squared errors is rounding, and no evidence of a better fit."""

    @classmethod
    def of_kernel(
        cls, kernel: Tensor, targets: Tensor, penalties: Tensor, *, has_intercept: bool = True
    ) -> Self:
        if has_intercept:
            kernel = _centre(_centre(kernel, 1), 2)
        spectrum, basis = torch.linalg.eigh(kernel)
        # The constant vector is in the null space only up to rounding; this removes it outright.
        basis = _centre(basis, 1) if has_intercept else basis
        return cls(basis, spectrum.clamp_(min=0), targets, penalties, has_intercept)

    @classmethod
    def of_features(cls, features: Tensor, targets: Tensor, penalties: Tensor) -> Self:
        """The kernel is features @ featuresᵀ; the smaller of the two products is decomposed."""
        if features.shape[2] >= features.shape[1]:
            return cls.of_kernel(features @ features.mT, targets, penalties)
        features = _centre(features, 1)
        spectrum, rotation = torch.linalg.eigh(features.mT @ features)
        # Directions that rounding alone produced would be scaled up to noise.
        real = spectrum > 1e-12 * spectrum[:, -1:]
        basis = features @ (rotation * torch.where(real, spectrum.rsqrt(), 0.0)[:, None])
        return cls(basis, spectrum * real, targets, penalties)

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For targets [B, C, N], the residuals [B, C, N] and the duals in the basis [B, C, M]."""
        targets = _centre(targets, 2) if self.has_intercept else targets
        duals = targets @ self.basis / (self.spectrum[:, None] + self.penalties[..., None])
        return targets - (duals * self.spectrum[:, None]) @ self.basis.mT, duals

    def shrinkage(self) -> Tensor:
        """[B, C, M]: the share of each direction that is fitted."""
        return self.spectrum[:, None] / (self.spectrum[:, None] + self.penalties[..., None])

    def leverage(self) -> Tensor:
        """[B, C, N]: the weight of each reward in its own fitted value."""
        return self.shrinkage() @ self.basis.square().mT + self.has_intercept / self.basis.shape[1]

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Held-out errors, and −2 log marginal likelihoods without each row: [B, C, N] each."""
        rows = self.targets.shape[1]
        ratios = self.spectrum[:, None] / self.penalties[..., None]
        slack = (1 - self.leverage()).clamp_(min=_LEAST_SLACK)
        residuals, duals = self.solve(self.targets[:, None])
        held_out = residuals / slack
        roughness = (duals.square() * self.spectrum[:, None]).sum(2) * self.penalties
        misfit = (residuals.square().sum(2) + roughness)[..., None] - residuals * held_out
        # The scale of the rewards is integrated out, under a prior uniform in its logarithm.
        freedom = rows - 1 - self.has_intercept
        constant = freedom * math.log(math.pi) - 2 * math.lgamma(freedom / 2)
        constant += self.has_intercept * math.log(rows)
        volume = ratios.log1p().sum(2, keepdim=True) + slack.log() + constant
        return held_out, freedom * misfit.clamp_(
            min=self.least_misfit
        ).log_() + volume + self.handicap


class Blend(NamedTuple):
    held_out: Tensor
    residuals: Tensor
    duals: list[Tensor]
    """[B, N] for each family: h is a constant plus the sum of their kernel @ duals."""
    leaders: list[tuple[Family, Tensor]]
    alone: list[tuple[Tensor, Tensor]]
    """Each family's `leave_one_out`."""

    def fit(self, slopes: Tensor) -> Fit:
        return Fit(self.held_out, self.residuals, slopes, self.leaders)


def average_held_out(candidates: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The held-out errors [B, N] of the posterior average, and its weights [B, all C, N]."""
    errors, scores = (torch.cat(parts, 1) for parts in zip(*candidates, strict=True))
    weights = (-scores / 2).softmax(1)
    return (weights * errors).sum(1), weights


def blend(families: Sequence[Family], omitted: Tensor) -> Blend:
    alone = [family.leave_one_out() for family in families]
    held_out, weights = average_held_out(alone)
    parts = (weights * omitted[:, None]).split([f.penalties.shape[1] for f in families], 1)
    residuals = omitted * held_out
    duals, leaders = [], []
    for family, part, (errors, _) in zip(families, parts, alone, strict=True):
        # A fit without row i is the fit in which its reward is replaced by its prediction.
        left, dual = family.solve(
            part.sum(2, keepdim=True) * family.targets[:, None] - part * errors
        )
        residuals = residuals + left.sum(1)
        duals.append((family.basis @ dual.sum(1)[..., None])[..., 0])
        best = family.penalties.gather(1, part.sum(2).argmax(1, keepdim=True))
        leaders.append((replace(family, penalties=best), part.sum((1, 2))))
    return Blend(held_out, residuals, duals, leaders, alone)


def _centre(values: Tensor, axis: int) -> Tensor:
    return values - values.mean(axis, keepdim=True)
