"""Means and variances over independent replicates, merged chunk by chunk."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import map_arrays
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.interface import LeftOut, Summary, Tensors

# The power of the count by which each sum is divided. An allowance is for one draw among them all.
_POWERS = {
    "gradient": 1,
    "variance": 2,
    "allowance": 3,
    "unseen_reward": 1,
    "expected_reward": 1,
    "expected_reward_variance": 2,
    "expected_reward_allowance": 3,
}


@dataclass(slots=True)
class SampleMean:
    """Of the replicates' gradients."""

    count: int
    mean: Tensor
    deviations: Tensor
    """The sum of squared deviations from `mean`."""
    details: Tensors = field(default_factory=dict)
    """As in `Summary`. They are averaged over the replicates of all chunks."""
    largest: Tensors = field(default_factory=dict)
    """Figures of which the largest over all chunks is kept."""
    finish: Callable[..., Summary] = replace
    """It is given the summary, and `largest` by name. By default, those are fields to set."""

    @classmethod
    def of(cls, gradients: Tensor, **fields: Any) -> Self:
        """From one gradient for each replicate: [B, R, *E]."""
        mean = gradients.mean(1)
        return cls(gradients.shape[1], mean, (gradients - mean[:, None]).square_().sum(1), **fields)

    @classmethod
    def of_scores(
        cls, distribution: Distribution, samples: Tensor, weights: Tensor, **fields: Any
    ) -> Self:
        """From replicates Σ_m weight x score, with samples [B, R, M, D] and weights [B, R, M]."""
        count = samples.shape[1]
        total, squares = distribution.replicate_sums(samples, weights)
        mean = total / count
        return cls(count, mean, (squares - total * mean).clamp_(min=0), **fields)

    def with_baseline(self, rewards: Tensor, multipliers: Tensor) -> Self:
        """For rewards [B, R], and what multiplies each score once a baseline is off. Where that is
        far from the rewards, an undrawn outcome would move the mean by more than their spread."""
        extremes = torch.stack([rewards, -rewards, multipliers.abs()]).amax(2)
        return replace(self, largest={"extremes": extremes}, finish=_reaching)

    def merge(self, later: Self) -> Self:
        count, step = self.count + later.count, later.mean - self.mean
        share = later.count / count
        return type(self)(
            count,
            self.mean + step * share,
            self.deviations + later.deviations + step.square() * (self.count * share),
            {name: mean.lerp(later.details[name], share) for name, mean in self.details.items()},
            map_arrays(torch.maximum, self.largest, later.largest),
            self.finish,
        )

    @property
    def variance(self) -> Tensor:
        """Of the mean, given two replicates or more."""
        return self.deviations / (self.count * (self.count - 1))

    def summarise(self) -> Summary:
        variance = self.variance if self.count > 1 else None
        summary = Summary(self.mean, variance, self.count - 1, details=dict(self.details))
        return self.finish(summary, **self.largest)


def _reaching(summary: Summary, extremes: Tensor) -> Summary:
    highest, minus_lowest, multiplier = extremes
    return replace(summary, unseen_reward=torch.maximum(highest + minus_lowest, multiplier))


@dataclass(slots=True)
class MeanOfSummaries:
    """For replicates that are each a finished estimate, with error bars of its own."""

    total: Summary
    count: int = 1

    def merge(self, later: Self) -> Self:
        total = map_arrays(torch.add, self.total, later.total)
        total.exact = self.total.exact & later.total.exact
        return type(self)(total, self.count + later.count)

    def summarise(self) -> Summary:
        summary, n = replace(self.total), self.count
        for name, power in _POWERS.items():
            if (total := getattr(summary, name)) is not None:
                setattr(summary, name, total / n**power)
        if summary.left_out:
            change, null, whole, doubted = summary.left_out
            summary.left_out = LeftOut(change / n, null / n**2, whole / n**2, doubted)
        return summary
