"""The sample covariance of reward and score, with its jackknife variance, in closed form.

With a = reward - mean reward, t the score and d = a (t - mean t), the covariance is
Σ d / (n - 1). Leaving out row i moves it by a multiple of d_i - mean d, so the jackknife variance
is n Σ (d - mean d)² / ((n - 1)(n - 2)²). Both follow from sums of powers of a and t.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.distributions.base import Distribution, PowerSums, per_entry
from gradmill_engine.method import Summary


@dataclass(slots=True)
class Covariance:
    count: int
    mean_reward: Tensor
    """[B]."""
    reward_squares: Tensor
    """Σ a²: [B]."""
    sums: PowerSums
    """Weighted by 1, a and a²."""

    @classmethod
    def of(
        cls, distribution: Distribution, samples: Tensor, rewards: Tensor, *, whole: bool
    ) -> Self:
        """`whole` says that no other chunk will be merged in."""
        # Taking off one reward first makes equal rewards cancel exactly.
        count, first = rewards.shape[1], rewards[:, :1]
        centred = rewards - first
        total = centred.sum(1, keepdim=True)
        centred.sub_(total, alpha=1 / count)
        squares = centred * centred
        powers = torch.stack([torch.ones_like(centred), centred, squares], 1)
        sums = distribution.power_sums(samples, powers, sparse=whole)
        return cls(count, first.add(total, alpha=1 / count)[:, 0], squares.sum(1), sums)

    def merge(self, later: Self) -> Self:
        count, step = self.count + later.count, later.mean_reward - self.mean_reward
        shifts = step * (-later.count / count), step * (self.count / count)

        def add(mine: Tensor, theirs: Tensor) -> Tensor:
            return _recentre(mine, shifts[0]).add_(_recentre(theirs, shifts[1]))

        quadratic = None
        if self.sums.quadratic is not None and later.sums.quadratic is not None:
            quadratic = add(self.sums.quadratic, later.sums.quadratic)
        between = step.square() * (self.count * later.count / count)
        return type(self)(
            count,
            self.mean_reward - shifts[0],
            self.reward_squares + later.reward_squares + between,
            PowerSums(add(self.sums.linear, later.sums.linear), quadratic),
        )

    def summarise(self) -> Summary:
        n, sums = self.count, self.sums
        totals, products, weighted = sums.linear.unbind(1)
        gradient = products * (1 / (n - 1))
        if n < 3:
            return Summary(gradient, None, categories=sums.categories)
        # Σ d² - (Σ d)² / n, with Σ d² = Σ a²t² + mean t (mean t Σ a² - 2 Σ a²t).
        inner = torch.addcmul(
            weighted, totals, per_entry(self.reward_squares, totals), value=-0.5 / n
        )
        squares = weighted if sums.quadratic is None else sums.quadratic[:, 2]
        spread = torch.addcmul(squares, totals, inner, value=-2 / n)
        spread.addcmul_(products, products, value=-1 / n).clamp_(min=0)
        return Summary(gradient, spread.mul_(n / ((n - 1) * (n - 2) ** 2)), n - 1, sums.categories)


def _recentre(sums: Tensor, shift: Tensor) -> Tensor:
    """Turn sums weighted by 1, a and a² into those for a + shift, in place."""
    plain, once, twice = sums.unbind(1)
    shift = per_entry(shift, plain)
    twice.addcmul_(once, shift, value=2).addcmul_(plain, shift.square())
    once.addcmul_(plain, shift)
    return sums
