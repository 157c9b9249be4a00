"""Chosen rows, described by the same few weights however they were chosen."""

from typing import NamedTuple, TypeAlias

from torch import Tensor, float64

from gradmill_engine.backend.arrays import as_tensor
from gradmill_engine.backend.choice import backend_for
from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.interface import Rows

Choices: TypeAlias = Bernoulli | Categorical

# The names under which an ask stores the fields after `samples`.
_MEMO_KEYS = ("own", "others", "omitted", "risk", "effort")


class WeightedSample(NamedTuple):
    """With h the surrogate and e_i the error at row i of the surrogate fitted without that row,

        gradient = ∇E[h] + Σ_i (exact_mass_i (f_i − h(x_i)) + sampled_weight_i e_i) score(x_i).

    All but `samples` and `effective_draws` are [B, N].
    """

    samples: Tensor
    """[B, N, D]: as the distribution has them, or in uint8."""
    exact_mass: Tensor
    """The probability that a row accounts for exactly."""
    sampled_weight: Tensor
    """The probability of undrawn outcomes that a row stands in for."""
    omitted: Tensor
    """h is the average, with these weights, of the fits that each leave out one row."""
    variance_weight: Tensor
    """The variance that a row adds for each unit of (e score)²."""
    effective_draws: Tensor
    """[B]: a rare outcome of probability p appears `effective_draws` x p times, on average."""

    @classmethod
    def of(cls, rows: Rows) -> "WeightedSample":
        samples = rows.samples
        assert samples is not None
        if rows.memo:
            return cls(samples, *(rows.memo[key] for key in _MEMO_KEYS))
        # Plain draws weigh the same, so they need no memo.
        share = samples.new_full(samples.shape[:2], 1 / samples.shape[1], dtype=float64)
        return cls(samples, 0 * share, share, share, share.square(), 1 / share[:, 0])

    def omitted_among(self, fitted: int) -> Tensor:
        """[B, fitted]: `omitted`, for a surrogate that is fitted to the first rows only.

        Independent rows keep their proportions, and a race leaves out the last that is fitted.
        """
        if fitted >= self.omitted.shape[1]:
            return self.omitted
        omitted = self.omitted[:, :fitted].clone()
        omitted[:, -1] += omitted.sum(1) == 0
        return omitted / omitted.sum(1, keepdim=True)


def as_rows(draws: WeightedSample, *, distinct: bool, replicates: int = 1) -> Rows:
    """`distinct` is for a race, whose spare rows go unevaluated once it runs out of outcomes.

    The rows' weights sum to 1 and give E[f] without bias, for any f. They are the gradient's
    formula with 1 for the score and the other rows' mean for h. Plain importance weights do not
    sum to 1, so a reward's offset would become noise.
    """
    backend = backend_for(draws.samples.device)
    exact, sampled, omitted = map(backend.view, draws[1:4])
    unaccounted, of_others = 1 - exact.sum(1)[:, None], sampled.sum(1)[:, None] - sampled
    weights = exact + sampled + (unaccounted * (1 - omitted) - of_others) / (exact.shape[1] - 1)
    live, memo = None, dict(zip(_MEMO_KEYS, draws[1:], strict=True))
    if distinct:
        complete = (sampled == 0).all(1)[:, None]
        weights = backend.xp.where(complete, exact, weights)
        live = as_tensor(~complete | (exact > 0))
    weights /= replicates
    return Rows(draws.samples, as_tensor(weights), live=live, memo=memo, distinct=distinct)
