"""Regressions averaged so that no row has a say in its own prediction.

Each row weighs the candidates by their marginal likelihood on the other rows, which needs no
refit. So choosing among them adds no bias.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from gradmill_engine.surrogates.smoothers import Smoother

# Bayes' rule would have 2. No candidate is the true model, so a softer vote has less error.
TEMPERATURE = 4.0
_TINY = 1e-300
# A smaller share of a sum is taken to be rounding.
_ROUNDING = 1e-13
_NO_SHARE = 1e-20


class Candidates:
    """C regressions of one kind, with each row left out in turn. Figures are [B, C, N]."""

    def __init__(
        self, smoother: Smoother, targets: Tensor, handicaps: Tensor, has_intercept: Sequence[bool]
    ) -> None:
        """`targets` is [B, C or 1, N]. A handicap is added to −2 log likelihood; an infinite one
        keeps a candidate from predicting a row."""
        self.smoother, self.targets = smoother, targets
        self.diagonal = smoother.diagonal.clamp_(min=_ROUNDING)
        residuals = smoother.residuals(targets[:, :, None])[:, :, 0]
        errors, whole = residuals / self.diagonal, (targets * residuals).sum(2, keepdim=True)
        without = torch.addcmul(whole, residuals, errors, value=-1)
        self.misfits = torch.maximum(without, whole.abs() * _ROUNDING + _TINY)
        freedom, constant = _likelihood_terms(
            targets.shape[2], tuple(has_intercept), targets.device
        )
        scores = torch.addcmul(self.diagonal.log(), self.misfits.log(), freedom)
        scores += handicaps + (smoother.volume[..., None] + constant)
        # A fit that overflowed, or whose factorisation failed, gets no vote.
        self.scores = scores.nan_to_num_(torch.inf, torch.inf, torch.inf)
        """−2 log marginal likelihood."""
        self.errors = errors.nan_to_num_(0.0, 0.0, 0.0)


@lru_cache
def _likelihood_terms(
    rows: int, has_intercept: tuple[bool, ...], device: torch.device
) -> tuple[Tensor, ...]:
    """[C, 1] each: the degrees of freedom without one row, and the constant that is left once the
    scale of the rewards is integrated out, under a prior uniform in its logarithm."""
    freedoms = [rows - 1 - each for each in has_intercept]
    constants = [n * math.log(math.pi) - 2 * math.lgamma(max(n, 1) / 2) for n in freedoms]
    terms = torch.tensor([freedoms, constants], dtype=torch.float64, device=device)
    return terms[..., None].unbind()


class Blend:
    """The surrogate h is the average, with the weights `omitted` [B, N], of the blends that each
    leave out one row."""

    def __init__(self, groups: Sequence[Candidates], omitted: Tensor) -> None:
        self._groups, self._omitted = groups, omitted
        self._sizes = [group.errors.shape[1] for group in groups]
        self._errors = torch.cat([group.errors for group in groups], 1)
        self._scores = torch.cat([group.scores for group in groups], 1)
        self._votes = (self._scores / -TEMPERATURE).softmax(1)
        self.held_out = (self._votes * self._errors).sum(1)
        """[B, N]: each reward, less what the other rows predict for it."""
        self.shares = (self._votes * omitted[:, None]).sum(2)
        """[B, all C]: each candidate's weight in h."""

    def residuals(self) -> Tensor:
        """[B, all C, N]: the residuals of each candidate's part of h, which are also its duals."""
        # A fit without row i is the fit in which its reward is replaced by its prediction.
        replaced = (self._votes * self._errors * self._omitted[:, None]).split(self._sizes, 1)
        shares, largest = self.shares[..., None].split(self._sizes, 1), self.shares.amax(0).tolist()
        parts, first = [], 0
        for group, share, change in zip(self._groups, shares, replaced, strict=True):
            if max(largest[first : first + share.shape[1]]) < _NO_SHARE:
                parts.append(torch.zeros_like(change))
            else:
                targets = torch.addcmul(change.neg(), share, group.targets)
                parts.append(group.smoother.residuals(targets[:, :, None])[:, :, 0])
            first += share.shape[1]
        return torch.cat(parts, 1).nan_to_num_(0.0, 0.0, 0.0)

    def held_out_among(self, candidates: slice) -> Tensor:
        """What `held_out` would be if there were no other candidates."""
        votes = (self._scores[:, candidates] / -TEMPERATURE).softmax(1)
        return (votes * self._errors[:, candidates]).sum(1)

    def leverage(self) -> Tensor:
        """[B, N]: the weight of each reward in its own fitted value, in the leading candidate."""
        return 1 - self._leading_diagonal

    def mutual_dependence(self, rows: Tensor) -> Tensor:
        """[B, V, N] for rows [B, V]: Δ_ij Δ_ji in the leading candidate, where Δ_ij is the change
        in row i's held-out error when row j is left out as well."""
        shared = self.held_out.new_zeros(*rows.shape, self.held_out.shape[1])
        leaders = self._leaders[1]
        first, leading = 0, set(leaders.tolist())
        for group, size in zip(self._groups, self._sizes, strict=True):
            if leading.intersection(range(first, first + size)):
                columns = group.smoother.columns((leaders - first).clamp(0, size - 1), rows)
                shared = torch.where(leaders[:, None, None] >= first, columns, shared)
            first += size
        diagonal, errors = self._leading_diagonal, self._errors[self._leaders]
        my_error, their_error = errors.gather(1, rows)[..., None], errors[:, None]
        on_me, on_them = shared / diagonal.gather(1, rows)[..., None], shared / diagonal[:, None]
        both = (on_me * on_them).scatter_(2, rows[..., None], 0.0)
        products = on_them.mul_(my_error).sub_(their_error)
        products *= on_me.mul_(their_error).sub_(my_error)
        return products.mul_(both).div_(both.neg_().add_(1).clamp_(min=_ROUNDING).square_())

    @cached_property
    def _leaders(self) -> tuple[Tensor, Tensor]:
        """An index of each problem's candidate with the largest share."""
        return torch.arange(len(self.shares), device=self.shares.device), self.shares.argmax(1)

    @cached_property
    def _leading_diagonal(self) -> Tensor:
        return torch.cat([group.diagonal for group in self._groups], 1)[self._leaders]
