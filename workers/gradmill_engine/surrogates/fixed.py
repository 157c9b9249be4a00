"""The regressions under the fixed priors, tried stage by stage.

Whether a prior is tried is decided for each row from the other rows alone, so it adds no bias. A
prior that no row of a problem asks for is never factorised.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray, as_numpy
from gradmill_engine.backend.choice import Backend
from gradmill_engine.backend.devices import to_device
from gradmill_engine.surrogates.blend import (
    Candidates,
    GroupSmoother,
    KernelSmoother,
    MeanSmoother,
    Smoother,
)
from gradmill_engine.surrogates.cholesky import inverse_cholesky
from gradmill_engine.surrogates.designs.base import Design
from gradmill_engine.surrogates.kernels import PARTS, Distances, centred_grams
from gradmill_engine.surrogates.priors import CONSTANT, GOOD_MISFIT_RATIO, Prior, Stages
from gradmill_protocol.wire.tensors import Array


class FixedFits:
    def __init__(
        self,
        design: Design,
        distances: Distances | None,
        targets: BackendArray,
        stages: Stages,
        dtype: torch.dtype,
    ) -> None:
        """`distances` compares the rows with themselves. One variable needs none."""
        self._design, self._distances, self._targets = design, distances, targets[:, None]
        (problems, rows), backend = targets.shape, design.backend
        self.spread = design.spread()
        constant = Candidates(MeanSmoother(problems, rows, backend), self._targets, 0.0, [True])
        self.candidates, self._priors = [constant], [CONSTANT]
        self._weights = [backend.zeros((problems, 1, len(PARTS)))]
        self.in_float64 = dtype == torch.float64
        """Whether any regression was solved in float64."""
        leaders = None
        for number, stage in enumerate(stages):
            if number:
                leaders = leaders or self._leaders()
                offsets = self._offsets(stage, *leaders)
                asked = as_numpy(backend.xp.amin(offsets, 2) < math.inf)
            else:
                offsets = backend.from_host(np.array([[[p.score_offset] for p in stage]]))
                asked = np.ones((1, len(stage)), bool)
            wanted = np.flatnonzero(asked.any(0)).tolist()
            # One variable's fits are all in float64, and cheap.
            exact = [n for n in wanted if stage[n].exact or not distances]
            for some, floats in (
                ([n for n in wanted if n not in exact], dtype),
                (exact, torch.float64),
            ):
                if some:
                    own = offsets[:, backend.from_host(np.array(some))]
                    self._add([stage[n] for n in some], own, asked[:, some], floats)
                    leaders = None

    def duals(self, residuals: BackendArray) -> BackendArray:
        """[B, parts, N], from the residuals [B, C, N] of these candidates and any after them."""
        weights = self._design.backend.xp.concatenate(self._weights, 1)
        return weights.mT @ residuals[:, : len(self._priors)]

    def _leaders(self) -> tuple[BackendArray, BackendArray]:
        """[B, N] each: the best of the priors so far for each row, and its misfit ratio."""
        backend, join = self._design.backend, self._design.backend.xp.concatenate
        leaders = join([group.scores for group in self.candidates], 1).argmin(1)
        misfits = join([group.misfits for group in self.candidates], 1)
        leading = misfits[backend.places(leaders)[0], leaders, backend.arange(leaders.shape[1])]
        totals = backend.from_host(np.array([1 + 1 / prior.penalty for prior in self._priors]))
        return leaders, leading / misfits[:, 0] * totals[leaders]

    def _offsets(
        self, stage: tuple[Prior, ...], leaders: BackendArray, ratios: BackendArray
    ) -> BackendArray:
        """[B, C, N]: each prior's `score_offset` for the rows that ask for it, else infinity."""
        backend = self._design.backend
        least, most, offsets = _conditions(stage, tuple(self._priors), backend)
        asks = (ratios >= least[:, leaders]) & (ratios <= most)
        return backend.xp.where(asks, offsets, math.inf).swapaxes(0, 1)

    def _add(
        self, priors: list[Prior], offsets: BackendArray, asked: Array, dtype: torch.dtype
    ) -> None:
        design, backend = self._design, self._design.backend
        in_penalties = np.array([[v / prior.penalty for v in prior.variances] for prior in priors])
        weights = backend.from_host(in_penalties) / self.spread[:, None, None]
        smoother: Smoother
        if self._distances is None:
            effects = weights[..., 0] * (design.categories / (design.categories - 1))
            smoother = GroupSmoother(design.first_variable(), effects, backend)
        else:
            used = [any(part) for part in in_penalties.T]
            roots = _factorise(self._distances, weights, used, asked, dtype)
            smoother = KernelSmoother(roots, backend)
        self.candidates.append(Candidates(smoother, self._targets, offsets, [True] * len(priors)))
        self._priors += priors
        self._weights.append(weights)
        self.in_float64 |= dtype == torch.float64


@lru_cache(maxsize=1024)
def _conditions(
    stage: tuple[Prior, ...], tried: tuple[Prior, ...], backend: Backend
) -> tuple[BackendArray, ...]:
    """For a stage's C priors: the least misfit ratio [C, tried] at which a row asks for each, by
    the prior that leads there; the most [C, 1, 1]; and their score offsets [C, 1, 1]."""
    follows = np.array([[not p.after or leader in p.after for leader in tried] for p in stage])
    least, most, offsets = np.array([(*p.misfit_range, p.score_offset) for p in stage]).T[..., None]
    least = np.maximum(least, [GOOD_MISFIT_RATIO * leader.exact for leader in tried])
    tables = np.where(follows, least, np.nan), most[..., None].copy(), offsets[..., None].copy()
    return tuple(map(backend.from_host, tables))


def _factorise(
    distances: Distances, weights: BackendArray, used: list[bool], asked: Array, dtype: torch.dtype
) -> Tensor:
    """[B, C, N, N]: inverse Cholesky factors. Where no row has `asked` [B, C], the identity."""
    if not (everywhere := asked.all()):
        weights = weights * distances.backend.from_host(asked[..., None])
    (roots,) = centred_grams([distances], weights, dtype, used)
    roots.diagonal(dim1=2, dim2=3).add_(1)
    if everywhere:
        return inverse_cholesky(roots, overwrite=True)
    flat, places = roots.flatten(0, 1), to_device(np.flatnonzero(asked), roots.device)
    flat.index_copy_(0, places, inverse_cholesky(flat.index_select(0, places), overwrite=True))
    return roots
