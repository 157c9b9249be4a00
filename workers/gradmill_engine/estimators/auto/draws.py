"""Chosen rows, described by the same few weights however they were chosen."""

from typing import NamedTuple, TypeAlias

from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray, as_tensor
from gradmill_engine.backend.choice import backend_for
from gradmill_engine.distributions import Bernoulli, Categorical, Subset
from gradmill_engine.interface import Rows
from gradmill_engine.randomness.noise import Noise

Choices: TypeAlias = Bernoulli | Categorical


class Draws(NamedTuple):
    """With h the surrogate and e_i the error at row i of the surrogate fitted without that row,

        gradient = ∇E[h] + Σ_i (own_i (f_i − h(x_i)) + others_i e_i) score(x_i).

    All but `samples` and `effort` are [B, N]. They are stored with an ask under these names.
    """

    samples: Tensor
    """[B, N, D]: as the distribution has them, or in uint8."""
    own: Tensor
    """The probability that a row accounts for exactly."""
    others: Tensor
    """The probability of undrawn outcomes that it stands in for."""
    omitted: Tensor
    """h is the average, with these weights, of the fits that each leave out one row."""
    risk: Tensor
    """The variance that a row adds for each unit of (e score)²."""
    effort: Tensor
    """[B]: a rare outcome of probability p appears `effort` x p times, on average."""

    def omitted_among(self, fitted: int) -> Tensor:
        """[B, fitted]: `omitted`, for a surrogate that is fitted to the first rows only.

        Independent rows keep their proportions, and a race leaves out the last that is fitted.
        """
        if fitted >= self.omitted.shape[1]:
            return self.omitted
        omitted = self.omitted[:, :fitted].clone()
        omitted[:, -1] += omitted.sum(1) == 0
        return omitted / omitted.sum(1, keepdim=True)


def draw_plainly(policy: Choices | Subset, noise: Noise, rows: int) -> Tensor:
    if isinstance(policy, Bernoulli):
        return policy.sample_bytes(noise, rows)
    return policy.sample(noise, rows)


def as_rows(draws: Draws, *, distinct: bool, replicates: int = 1) -> Rows:
    """`distinct` is for a race, whose spare rows go unevaluated once it runs out of outcomes."""
    memo, backend = draws._asdict(), backend_for(draws.samples.device)
    own, others, omitted = map(backend.view, draws[1:4])
    weights, live = reward_weights(own, others, omitted), None
    if distinct:
        complete = (others == 0).all(1)[:, None]
        weights, live = backend.xp.where(complete, own, weights), as_tensor(~complete | (own > 0))
    samples = memo.pop("samples")
    return Rows(samples, as_tensor(weights / replicates), live=live, memo=memo, distinct=distinct)


def draws_of(rows: Rows) -> Draws:
    assert rows.samples is not None
    return Draws(rows.samples, **rows.memo)


def reward_weights(own: BackendArray, others: BackendArray, omitted: BackendArray) -> BackendArray:
    """[B, N] weights that sum to 1 and give E[f] without bias, for any f.

    They are the gradient's formula with 1 for the score and the other rows' mean for h. Plain
    importance weights do not sum to 1, so a reward's offset would become noise.
    """
    unaccounted, lent = 1 - own.sum(1)[:, None], others.sum(1)[:, None] - others
    return own + others + (unaccounted * (1 - omitted) - lent) / (own.shape[1] - 1)
