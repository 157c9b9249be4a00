"""A Gaussian process conditioned on rows that were evaluated before this request's were drawn."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from gradmill_engine.surrogates.blend import Candidates
from gradmill_engine.surrogates.cholesky import inverse_cholesky
from gradmill_engine.surrogates.kernels import Distances
from gradmill_engine.surrogates.smoothers import KernelSmoother

# Of `kernels.PARTS` and of noise, until the rewards say otherwise.
USUAL_VARIANCES = (0.35, 0.3, 0.1, 0.15, 0.05, 0.05)
LEAST_VARIANCE = 1e-6

# With less noise than this, in units of `Design.spread`, a factorisation would be mostly rounding.
_LEAST_NOISE = {torch.float32: 1e-3, torch.float64: 1e-6}
# The prior variance of a jump in the mean reward, over the rewards' variance.
_LEVEL_VARIANCE = 100.0
# The prior in favour of the reward not having changed between requests, in −2 log likelihood.
_PERSISTENCE = -12.0
# How many rows' worth of evidence the usual variances count for.
_PRIOR_ROWS = 1.0
# Random vectors with which the traces in an update of the variances are estimated.
_PROBES = 7
_TINY = 1e-300


class Past(NamedTuple):
    """Up to H earlier rows of each problem, the most useful first."""

    samples: Tensor
    """[B, H, D]."""
    rewards: Tensor
    known: Tensor
    """[B, H]: false for padding."""
    variances: Tensor
    """[B, parts + 1], as `USUAL_VARIANCES`."""


class Posterior:
    """The process given H earlier rows, at N new ones. `distances` lists the earlier rows first."""

    def __init__(
        self, distances: Distances, past: Past, spread: Tensor, dtype: torch.dtype
    ) -> None:
        old, known = past.known.shape[1], past.known.double()
        noise = torch.maximum(past.variances[:, -1], _LEAST_NOISE[dtype] * spread)
        self._variances = torch.cat([past.variances[:, :-1], noise[:, None]], 1)
        self._distances, self._has_rows = distances.part(slice(old), slice(old)), past.known.any(1)
        self._count = known.sum(1, keepdim=True).clamp_(min=1)
        self.weights = past.variances[:, :-1] / noise[:, None]
        """[B, parts], in units of the noise."""
        self.mean = (past.rewards * known).sum(1, keepdim=True) / self._count
        centred = (past.rewards - self.mean) * known
        self._scale = (centred.square().sum(1, keepdim=True) / self._count + _TINY).sqrt()

        gram, mask = distances.centred_gram(self.weights[:, None], dtype)[:, 0], known.to(dtype)
        # Padding is cut off from the other rows, which leaves it a dual of 0.
        gram[:, :, :old] *= mask[:, None]
        gram[:, :old, :old] *= mask[..., None]
        gram.diagonal(dim1=1, dim2=2).add_(1)
        self._known, self._root = mask, inverse_cholesky(gram[:, :old, :old])
        # From here on, vectors over the earlier rows are whitened: multiplied by that root.
        ones = torch.where(self._has_rows[:, None], known, 1.0)
        whitened = torch.stack([ones, centred / self._scale], 1).to(dtype) @ self._root.mT
        self._norm = torch.linalg.vector_norm(whitened[:, :1], dim=2, keepdim=True)
        self._ones = whitened[:, :1] / self._norm
        level = (whitened[:, 1:] * self._ones).sum(2, keepdim=True)
        self._rewards = whitened[:, 1:] - level * self._ones
        self._across = gram[:, old:, :old] @ self._root.mT
        self._unexplained = 1 / self._norm - self._ones @ self._across.mT
        self._among_new = gram[:, old:, old:]
        prediction = level / self._norm + self._rewards @ self._across.mT
        self._prediction = prediction[:, 0].double() * self._scale

    def candidates(self, rewards: Tensor) -> Candidates:
        """The reward as it was, and the same with another mean."""
        covariance = torch.baddbmm(self._among_new, self._across, self._across.mT, alpha=-1)
        covariance.addcmul_(self._unexplained, self._unexplained.mT)
        # The mean is taken off last, or a huge one would round the rewards away.
        misses = rewards - self._prediction
        targets = torch.stack([misses - self.mean, misses - misses[:, :1]], 1)
        # The likelihood of a fit with an intercept leaves out the prior density of its value.
        density = (2 * torch.pi * _LEVEL_VARIANCE * self._scale.square()).log()
        handicaps = torch.cat([_PERSISTENCE - density, torch.zeros_like(density)], 1)
        handicaps.masked_fill_(~self._has_rows[:, None], torch.inf)
        has_intercept = (False, True)
        smoother = KernelSmoother(
            inverse_cholesky(covariance[:, None], overwrite=True), has_intercept
        )
        return Candidates(smoother, targets, handicaps[..., None], has_intercept)

    def earlier_duals(self, share: Tensor, new_duals: Tensor) -> Tensor:
        """[B, H], in a surrogate that has a `share` [B] of this process, and `new_duals` [B, N]."""
        new = new_duals[:, None].to(self._root.dtype)
        lent = new @ self._across + (new * self._unexplained).sum(2, keepdim=True) * self._ones
        own, lent = (torch.cat([self._rewards, lent], 1) @ self._root).double().unbind(1)
        duals = (share[:, None] * self._scale * own - lent) * self._known
        return duals.nan_to_num_(0.0, 0.0, 0.0)

    def improved_variances(self) -> Tensor:
        """One of MacKay's updates of the marginal likelihood: each variance is multiplied by the
        part of the rewards that it explains, over the degrees of freedom that it uses."""
        probes = (
            _probes(self._root.shape[1], self._root.device).to(self._root) * self._known[:, None]
        )
        probes = probes - (probes * self._ones).sum(2, keepdim=True) * self._ones
        unit = (self._rewards.square().sum(2, keepdim=True) / self._count[..., None]).to(probes)
        vectors = torch.cat([self._rewards * unit.clamp(min=1e-30).rsqrt(), probes], 1) @ self._root
        signal = self._distances.quadratic_forms(vectors) * self.weights[:, None]
        forms = torch.cat([signal, vectors.square().sum(2, keepdim=True)], 2).clamp_(min=0)
        explained, freedom = forms[:, 0], forms[:, 1:].mean(1)
        variances, usual = self._variances, forms.new_tensor(USUAL_VARIANCES)
        # The geometric mean lets a variance fall towards 0 as long as the rewards keep asking.
        anchor = (usual * variances).sqrt()
        improved = (variances * explained + _PRIOR_ROWS * anchor) / (freedom + _PRIOR_ROWS)
        improved = (improved / improved.sum(1, keepdim=True)).clamp_(min=LEAST_VARIANCE)
        return torch.where(improved.isfinite().all(1, keepdim=True), improved, usual)


@lru_cache(maxsize=8)
def _probes(rows: int, device: torch.device) -> Tensor:
    """Fixed signs. They only tune a prior, so nothing rests on their being fresh."""
    signs = torch.randint(2, (_PROBES, rows), generator=torch.Generator().manual_seed(0))
    return (2 * signs - 1).to(device)
