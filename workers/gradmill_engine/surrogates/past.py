"""A Gaussian process conditioned on rows that were evaluated before this request's were drawn."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.backend.arrays import TINY, Backend, BackendArray, as_tensor, dot_rows
from gradmill_engine.surrogates.blend import Candidates, KernelSmoother
from gradmill_engine.surrogates.cholesky import PanelCholesky, inverse_cholesky
from gradmill_engine.surrogates.kernels import Distances, centred_grams, quadratic_forms

# The initial variances of `kernels.PARTS` and of noise.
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
    """The process given H earlier rows, at N new ones."""

    def __init__(
        self,
        panels: list[Distances],
        among_new: Distances | None,
        past: Past,
        spread: BackendArray,
        dtype: torch.dtype,
    ) -> None:
        """`panels` are those of the earlier rows, against themselves and then the new ones."""
        self._panels, self.backend = panels, panels[0].backend
        backend, xp = self.backend, self.backend.xp
        known, rewards = backend.view(past.known.double()), backend.view(past.rewards)
        variances = backend.view(past.variances)
        noise = xp.maximum(variances[:, -1], _LEAST_NOISE[dtype] * spread)[:, None]
        self._variances = xp.concatenate([variances[:, :-1], noise], 1)
        self.weights = variances[:, :-1] / noise
        """[B, parts], in units of the noise."""
        count = known.sum(1)[:, None]
        self._known, self._has_rows, self._count = known, count > 0, count.clip(1, None)
        self._mean = dot_rows(rewards, known)[:, None] / self._count
        centred = (rewards - self._mean) * known
        self._scale = xp.sqrt(dot_rows(centred, centred)[:, None] / self._count + TINY)

        every = [*panels, among_new] if among_new else panels
        grams = [gram[:, 0] for gram in centred_grams(every, self.weights[:, None], dtype)]
        if not past.known.all():
            _zero_padding(grams[: len(panels)], past.known)
        for gram in grams:
            gram.diagonal(dim1=1, dim2=2).add_(1)
        self._factor, self._covariance = PanelCholesky(grams, len(panels), backend), grams[-1]
        # From here on, vectors over the earlier rows are whitened.
        vectors = xp.stack([xp.where(self._has_rows, known, 1.0), centred / self._scale], 1)
        whitened, predicted = self._factor.whiten(vectors)
        norm = xp.sqrt(whitened[:, :1] @ whitened[:, :1].mT)
        self._ones = whitened[:, :1] / norm
        level = whitened[:, 1:] @ self._ones.mT
        self._rewards = whitened[:, 1:] - level * self._ones
        self._unexplained = (1 - predicted[:, :1]) / norm
        self._prediction = (predicted[:, 1:] + level * self._unexplained)[:, 0] * self._scale

    def candidates(self, rewards: BackendArray) -> Candidates:
        """Two regressions: the reward is unchanged, or its mean has shifted. This overwrites the
        covariance, so call it once."""
        backend, xp, unexplained = self.backend, self.backend.xp, as_tensor(self._unexplained)
        covariance = self._covariance.addcmul_(unexplained, unexplained.mT)
        # The mean is taken off last, or a huge one would round the rewards away.
        misses = rewards - self._prediction
        targets = xp.stack([misses - self._mean, misses - misses[:, :1]], 1)
        # The likelihood of a fit with an intercept leaves out the prior density of its value.
        density = xp.log(2 * math.pi * _LEVEL_VARIANCE * self._scale**2)
        offsets = xp.concatenate([_PERSISTENCE - density, xp.zeros_like(density)], 1)
        offsets = xp.where(self._has_rows, offsets, math.inf)
        root, has_intercept = inverse_cholesky(covariance[:, None], overwrite=True), (False, True)
        smoother = KernelSmoother(root, backend, has_intercept)
        return Candidates(smoother, targets, offsets[..., None], has_intercept)

    def earlier_duals(self, share: BackendArray, new_duals: BackendArray) -> BackendArray:
        """[B, H]: the earlier rows' duals, given this process's `share` [B] of the surrogate."""
        new = self.backend.xp.asarray(new_duals[:, None], dtype=self._ones.dtype)
        correction = self._factor.solve(-(new @ self._unexplained.mT) * self._ones, new)[:, 0]
        duals = (share[:, None] * self._scale * self._solved[:, 0] + correction) * self._known
        return self.backend.finite_or(duals, 0.0)

    def improved_variances(self) -> Tensor:
        """One of MacKay's updates of the marginal likelihood: each variance is multiplied by the
        part of the rewards that it explains, over the degrees of freedom that it uses."""
        backend, xp, vectors = self.backend, self.backend.xp, self._solved
        signal = quadratic_forms(self._panels, vectors) * self.weights[:, None]
        noise = backend.astype((vectors * vectors).sum(2)[..., None], "float64")
        forms = xp.concatenate([signal, noise], 2).clip(0, None)
        unit = (dot_rows(self._rewards, self._rewards)[:, None] / self._count).clip(1e-30, None)
        explained, freedom = forms[:, 0] / unit, forms[:, 1:].sum(1) / _PROBES
        variances, usual = self._variances, backend.from_host(np.array(USUAL_VARIANCES))
        # The geometric mean lets a variance fall towards 0 over successive updates.
        anchor = xp.sqrt(usual * variances)
        improved = (variances * explained + _PRIOR_ROWS * anchor) / (freedom + _PRIOR_ROWS)
        improved = (improved / improved.sum(1)[:, None]).clip(LEAST_VARIANCE, None)
        return as_tensor(xp.where(xp.isfinite(improved.sum(1))[:, None], improved, usual))

    @cached_property
    def _solved(self) -> BackendArray:
        """[B, 1 + probes, H]: the duals of the earlier rewards alone, and of random vectors."""
        xp, (problems, rows), ones = self.backend.xp, self._known.shape, self._ones
        probes = xp.asarray(_probes(rows, self.backend) * self._known[:, None], dtype=ones.dtype)
        vectors = xp.concatenate([self._rewards, probes - (probes @ ones.mT) * ones], 1)
        shape = (problems, 1 + _PROBES, self._unexplained.shape[2])
        return self._factor.solve(vectors, xp.zeros(shape, dtype=ones.dtype, device=ones.device))


def _zero_padding(grams: list[Tensor], known: Tensor) -> None:
    """Zero the padded rows and columns of the Gram matrix, so that they get no weight."""
    columns = grams[0].shape[2]
    mask = pad(known, (0, columns - known.shape[1]), value=True).to(grams[0].dtype)
    for gram in grams:
        own = mask[:, -gram.shape[2] :]
        gram.mul_(own[:, None]).mul_(own[:, : gram.shape[1], None])


@lru_cache(maxsize=8)
def _probes(rows: int, backend: Backend) -> BackendArray:
    """Fixed signs. They only tune a prior, so nothing rests on their being fresh."""
    signs = torch.randint(2, (_PROBES, rows), generator=torch.Generator().manual_seed(0))
    return backend.from_host(2.0 * signs.numpy() - 1)
