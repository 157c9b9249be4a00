"""Means and variances of gradients, in forms that merge across chunks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray, as_tensor, map_arrays
from gradmill_engine.distributions.base import Distribution, per_entry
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
    """Of the gradients of independent replicates."""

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


@dataclass(slots=True)
class Covariance:
    """The sample covariance of reward and score, with its jackknife variance, in closed form.

    With a = reward - mean reward, t the score and d = a (t - mean t), the covariance is Σ d / (n -
    1). Leaving out row i moves it by a multiple of d_i - mean d, so the jackknife variance is n Σ
    (d - mean d)² / ((n - 1)(n - 2)²). Both follow from sums of powers of a and t.
    """

    count: int
    mean_reward: BackendArray
    """[B]."""
    reward_squares: BackendArray
    """Σ a²: [B]."""
    linear: BackendArray
    """Σ t, Σ a t and Σ a² t: [B, 3, *E]."""
    quadratic: BackendArray | None
    """The same for t², where that differs."""
    categories: Tensor | None
    constant: Tensor | None = None
    """[B, *E]: a part of the gradient that is known exactly."""

    @classmethod
    def of(
        cls, distribution: Distribution, samples: Tensor, rewards: Tensor, *, whole: bool
    ) -> Self:
        """`whole` says that no other chunk will be merged in."""
        view = distribution.backend.view
        values, (problems, count) = view(rewards), rewards.shape
        powers = distribution.backend.empty((problems, 3, count))
        # Taking off one reward first makes equal rewards cancel exactly.
        centred = values - values[:, :1]
        offset = centred.sum(1) / count
        centred -= offset[:, None]
        squares = centred * centred
        powers[:, 0], powers[:, 1], powers[:, 2] = 1.0, centred, squares
        sums = distribution.power_sums(samples, as_tensor(powers), sparse=whole)
        quadratic = None if sums.quadratic is None else view(sums.quadratic)
        mean = values[:, 0] + offset
        return cls(count, mean, squares.sum(1), view(sums.linear), quadratic, sums.categories)

    def merge(self, later: Self) -> Self:
        count, step = self.count + later.count, later.mean_reward - self.mean_reward
        shifts = step * (-later.count / count), step * (self.count / count)

        def add(mine: BackendArray, theirs: BackendArray) -> BackendArray:
            return _recentre(mine, shifts[0]) + _recentre(theirs, shifts[1])

        quadratic = None
        if self.quadratic is not None and later.quadratic is not None:
            quadratic = add(self.quadratic, later.quadratic)
        between = step * step * (self.count * later.count / count)
        return type(self)(
            count,
            self.mean_reward - shifts[0],
            self.reward_squares + later.reward_squares + between,
            add(self.linear, later.linear),
            quadratic,
            None,
            self.constant,
        )

    def summarise(self) -> Summary:
        n = self.count
        totals, products, weighted = self.linear[:, 0], self.linear[:, 1], self.linear[:, 2]
        gradient = as_tensor(products / (n - 1))
        if self.constant is not None:
            gradient += self.constant
        if n < 3:
            return Summary(gradient, None, categories=self.categories)
        # Σ d² - (Σ d)² / n, with Σ d² = Σ a²t² + mean t (mean t Σ a² - 2 Σ a²t).
        spread = totals * per_entry(self.reward_squares / n, totals)
        spread -= 2 * weighted
        spread *= totals
        spread -= products * products
        spread /= n
        spread += weighted if self.quadratic is None else self.quadratic[:, 2]
        # Rounding can leave a true 0 just below it.
        variance = abs(spread) * (n / ((n - 1) * (n - 2) ** 2))
        return Summary(gradient, as_tensor(variance), n - 1, self.categories)


def _recentre(sums: BackendArray, shift: BackendArray) -> BackendArray:
    """Turn sums weighted by 1, a and a² into those for a + shift, in place."""
    plain, once, twice = sums[:, 0], sums[:, 1], sums[:, 2]
    shift = per_entry(shift, plain)
    twice += shift * (2 * once + shift * plain)
    once += shift * plain
    return sums
