"""Moments that carry more to their summary than a mean and a variance."""

from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from gradmill_engine.method import Summary, Tensors
from gradmill_engine.moments import ReplicateMoments


@dataclass(slots=True)
class Annotated:
    moments: ReplicateMoments
    means: Tensors = field(default_factory=dict)
    """[B] each: details that are averaged over the replicates of all chunks."""
    unseen_draws: Tensor | float | None = None
    """As in `Summary`, and the same in every chunk."""

    def merge(self, later: Self) -> Self:
        moments = self.moments.merge(later.moments)
        share = later.moments.count / moments.count
        means = {name: mean.lerp(later.means[name], share) for name, mean in self.means.items()}
        return replace(self, moments=moments, means=means)

    def summarise(self) -> Summary:
        return replace(self.moments.summarise(), details=self.means, unseen_draws=self.unseen_draws)
