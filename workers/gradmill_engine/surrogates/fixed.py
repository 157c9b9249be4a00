"""The regressions under the fixed priors, tried stage by stage.

Whether a prior is tried is decided for each row from the other rows alone, so it adds no bias. A
prior that no row of a problem asks for is never factorised.
"""

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.devices import to_device, to_host
from gradmill_engine.surrogates.blend import Candidates
from gradmill_engine.surrogates.cholesky import inverse_cholesky
from gradmill_engine.surrogates.designs import Design
from gradmill_engine.surrogates.kernels import PARTS, Distances
from gradmill_engine.surrogates.smoothers import (
    GroupSmoother,
    KernelSmoother,
    MeanSmoother,
    Smoother,
)
from gradmill_protocol.catalog.auto_priors import AS_EXPECTED, CONSTANT, Prior, Stages
from gradmill_protocol.wire.tensors import Array


class FixedFits:
    def __init__(
        self,
        design: Design,
        distances: Distances | None,
        targets: Tensor,
        stages: Stages,
        dtype: torch.dtype,
    ) -> None:
        """`distances` is that of the rows against themselves. One variable needs none."""
        self._design, self._distances, self._targets = design, distances, targets[:, None]
        self.spread = design.spread()
        constant = Candidates(MeanSmoother(targets), self._targets, targets.new_zeros(1), [True])
        self.candidates, self._priors = [constant], [CONSTANT]
        self._weights = [targets.new_zeros(len(targets), 1, len(PARTS))]
        for number, stage in enumerate(stages):
            wanted = self._wanted(stage) if number else {p: np.zeros(targets.shape) for p in stage}
            # One variable's fits are all in float64, and cheap.
            exact = {p: handicap for p, handicap in wanted.items() if p.exact or not distances}
            self._add({p: handicap for p, handicap in wanted.items() if p not in exact}, dtype)
            self._add(exact, torch.float64)

    def duals(self, residuals: Tensor) -> Tensor:
        """[B, parts, N], from the residuals [B, C, N] of these candidates and any after them."""
        return torch.cat(self._weights, 1).mT @ residuals[:, : len(self._priors)]

    def _wanted(self, stage: tuple[Prior, ...]) -> dict[Prior, Array]:
        """The priors that some row asks for, each with 0 for those rows and infinity for others.
        This is worked out on the host, which must know the answer in any case."""
        if not stage:
            return {}
        scores = np.concatenate([to_host(group.scores) for group in self.candidates], 1)
        misfits = np.concatenate([to_host(group.misfits) for group in self.candidates], 1)
        leaders, tried = scores.argmin(1), self._priors
        surprise = np.take_along_axis(misfits, leaders[:, None], 1)[:, 0] / misfits[:, 0]
        surprise *= np.array([1 + 1 / prior.penalty for prior in tried])[leaders]
        unsettled = ~np.array([prior.exact for prior in tried])[leaders] | (surprise > AS_EXPECTED)
        wanted = {}
        for prior in stage:
            follows = np.array([each in prior.after or not prior.after for each in tried])[leaders]
            least, most = prior.surprise
            if (asked := unsettled & follows & (surprise >= least) & (surprise <= most)).any():
                wanted[prior] = np.where(asked, 0.0, np.inf)
        return wanted

    def _add(self, wanted: dict[Prior, Array], dtype: torch.dtype) -> None:
        if not wanted:
            return
        design, spread = self._design, self.spread[:, None, None]
        # In units of the penalty.
        weights = spread.new_tensor([[v / p.penalty for v in p.variances] for p in wanted]) / spread
        handicaps = np.stack([h + p.handicap for p, h in wanted.items()], 1)
        smoother: Smoother
        if self._distances is None:
            effects = weights[..., 0] * (design.categories / (design.categories - 1))
            smoother = GroupSmoother(design.first_variable(), effects)
        else:
            used = [any(prior.variances[part] for prior in wanted) for part in range(len(PARTS))]
            asked = handicaps.min(2) < np.inf
            smoother = KernelSmoother(_factorise(self._distances, weights, used, asked, dtype))
        self.candidates.append(
            Candidates(
                smoother, self._targets, to_device(handicaps, spread.device), [True] * len(wanted)
            )
        )
        self._priors += wanted
        self._weights.append(weights)


def _factorise(
    distances: Distances, weights: Tensor, used: list[bool], asked: Array, dtype: torch.dtype
) -> Tensor:
    """[B, C, N, N]: inverse Cholesky factors. Where no row has `asked` [B, C], the identity."""
    if not (everywhere := asked.all()):
        weights = weights * to_device(asked[..., None], weights.device)
    roots = distances.centred_gram(weights, dtype, used)
    roots.diagonal(dim1=2, dim2=3).add_(1)
    if everywhere:
        return inverse_cholesky(roots, overwrite=True)
    flat, places = roots.flatten(0, 1), to_device(np.flatnonzero(asked), weights.device)
    flat.index_copy_(0, places, inverse_cholesky(flat.index_select(0, places), overwrite=True))
    return roots
