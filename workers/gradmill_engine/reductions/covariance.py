"""The sample covariance of reward and score, with its jackknife variance, in closed form.

With a = reward - mean reward, t the score and d = a (t - mean t), the covariance is
Σ d / (n - 1). Leaving out row i moves it by a multiple of d_i - mean d, so the jackknife variance
is n Σ (d - mean d)² / ((n - 1)(n - 2)²). Both follow from sums of powers of a and t.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray, as_tensor
from gradmill_engine.distributions.base import Distribution, per_entry
from gradmill_engine.interface import Summary


@dataclass(slots=True)
class Covariance:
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
