"""Moments that carry more to their summary than a mean and a variance."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.interface import Summary, Tensors
from gradmill_engine.reductions.moments import ReplicateMoments


def extremes_of(rewards: Tensor, multipliers: Tensor) -> Tensor:
    """[3, B], from rewards [B, R] and what multiplies each score once baselines are off."""
    return torch.stack([rewards, -rewards, multipliers.abs()]).amax(2)


@dataclass(slots=True)
class Annotated:
    moments: ReplicateMoments
    means: Tensors = field(default_factory=dict)
    """[B] each: details that are averaged over the replicates of all chunks."""
    unseen_draws: Tensor | float | None = None
    """As in `Summary`, and the same in every chunk."""
    extremes: Tensor | None = None
    """From `extremes_of`, where the baseline may be far from the rewards. An outcome that was never
    drawn would then move the estimate by much more than their spread."""
    unseen_reward: Tensor | None = None
    sensitivity: Tensor | None = None
    """These two are as in `Summary`. The largest over all chunks is kept."""

    def merge(self, later: Self) -> Self:
        moments = self.moments.merge(later.moments)
        share = later.moments.count / moments.count
        means = {name: mean.lerp(later.means[name], share) for name, mean in self.means.items()}
        return replace(
            self,
            moments=moments,
            means=means,
            extremes=_larger(self.extremes, later.extremes),
            unseen_reward=_larger(self.unseen_reward, later.unseen_reward),
            sensitivity=_larger(self.sensitivity, later.sensitivity),
        )

    def summarise(self) -> Summary:
        summary = self.moments.summarise()
        summary.unseen_reward, summary.sensitivity = self.unseen_reward, self.sensitivity
        if self.extremes is not None:
            highest, minus_lowest, multiplier = self.extremes
            summary.unseen_reward = torch.maximum(highest + minus_lowest, multiplier)
        return replace(summary, details=self.means, unseen_draws=self.unseen_draws)


def _larger(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else torch.maximum(first, second)
