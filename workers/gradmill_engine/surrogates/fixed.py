"""The regressions under the fixed priors, tried stage by stage.

Whether a prior is tried is decided for each row from the other rows alone, so it adds no bias. A
prior that no row of the chunk asks for is never factorised.
"""

import torch
from torch import Tensor

from gradmill_engine.surrogates.blend import Candidates
from gradmill_engine.surrogates.designs import Design
from gradmill_engine.surrogates.kernels import PARTS, Distances
from gradmill_engine.surrogates.smoothers import (
    GroupSmoother,
    KernelSmoother,
    MeanSmoother,
    Smoother,
)
from gradmill_protocol.catalog.auto_priors import AS_EXPECTED, CONSTANT, Prior, Stages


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
            wanted = self._wanted(stage) if number else dict.fromkeys(stage, targets.new_zeros(()))
            # One variable's fits are all in float64, and cheap.
            exact = {p: handicap for p, handicap in wanted.items() if p.exact or not distances}
            self._add({p: handicap for p, handicap in wanted.items() if p not in exact}, dtype)
            self._add(exact, torch.float64)

    def duals(self, residuals: Tensor) -> Tensor:
        """[B, parts, N], from the residuals [B, C, N] of these candidates and any after them."""
        return torch.cat(self._weights, 1).mT @ residuals[:, : len(self._priors)]

    def _wanted(self, stage: tuple[Prior, ...]) -> dict[Prior, Tensor]:
        """The priors that some row asks for, each with 0 for those rows and infinity for others."""
        if not stage:
            return {}
        leaders = torch.cat([group.scores for group in self.candidates], 1).min(1).indices
        misfits = torch.cat([group.misfits for group in self.candidates], 1)
        # For each prior so far: the unit of its surprise, whether it is exact, and what follows.
        facts = [
            [1 + 1 / tried.penalty, tried.exact, *(tried in p.after or not p.after for p in stage)]
            for tried in self._priors
        ]
        of_leader = misfits.new_tensor(facts).T[:, leaders]
        surprise = misfits.gather(1, leaders[:, None])[:, 0] * of_leader[0] / misfits[:, 0]
        least, most = misfits.new_tensor([prior.surprise for prior in stage]).T[..., None, None]
        settled = (of_leader[1] > 0) & (surprise <= AS_EXPECTED)
        asked = (of_leader[2:] > 0) & (surprise >= least) & (surprise <= most) & ~settled
        handicaps, needed = asked.double().log_().neg_(), asked.flatten(1).any(1).tolist()
        return {prior: handicaps[at] for at, prior in enumerate(stage) if needed[at]}

    def _add(self, wanted: dict[Prior, Tensor], dtype: torch.dtype) -> None:
        if not wanted:
            return
        design, spread = self._design, self.spread[:, None, None]
        # In units of the penalty.
        weights = spread.new_tensor([[v / p.penalty for v in p.variances] for p in wanted]) / spread
        smoother: Smoother
        if self._distances is None:
            effects = weights[..., 0] * (design.categories / (design.categories - 1))
            smoother = GroupSmoother(design.first_variable(), effects)
        else:
            used = [any(prior.variances[part] for prior in wanted) for part in range(len(PARTS))]
            covariances = self._distances.centred_gram(weights, dtype, used)
            covariances.diagonal(dim1=2, dim2=3).add_(1)
            smoother = KernelSmoother(covariances)
        shape = self._targets[:, 0].shape
        handicaps = torch.stack([(h + p.handicap).expand(shape) for p, h in wanted.items()], 1)
        self.candidates.append(Candidates(smoother, self._targets, handicaps, [True] * len(wanted)))
        self._priors += wanted
        self._weights.append(weights)
