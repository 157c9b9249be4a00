"""Chosen rows, described by the same few weights however they were chosen."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.interface import Rows

Choices: TypeAlias = Bernoulli | Categorical


class Draws(NamedTuple):
    """With h the surrogate and e_i the error at row i of the surrogate fitted without that row,

        gradient = ∇E[h] + Σ_i (own_i (f_i − h(x_i)) + others_i e_i) score(x_i).

    All but `samples` and `effort` are [B, N]. They are stored with an ask under these names.
    """

    samples: Tensor
    """[B, N, D]."""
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


def as_rows(draws: Draws, *, distinct: bool) -> Rows:
    """`distinct` is for a race, whose spare rows go unevaluated once it runs out of outcomes."""
    memo, weights = draws._asdict(), reward_weights(draws)
    samples = memo.pop("samples")
    if not distinct:
        return Rows(samples, weights, memo=memo)
    complete = (draws.others == 0).all(1, keepdim=True)
    live = ~complete | (draws.own > 0)
    return Rows(samples, torch.where(complete, draws.own, weights), live=live, memo=memo)


def draws_of(rows: Rows) -> Draws:
    assert rows.samples is not None
    return Draws(rows.samples, **rows.memo)


def reward_weights(draws: Draws) -> Tensor:
    """[B, N] weights that sum to 1 and give E[f] without bias, for any f.

    They are the gradient's formula with 1 for the score and the other rows' mean for h. Plain
    importance weights do not sum to 1, so a reward's offset would become noise.
    """
    rows = draws.own.shape[1]
    unaccounted = 1 - draws.own.sum(1, keepdim=True)
    lent = draws.others.sum(1, keepdim=True) - draws.others
    return draws.own + draws.others + (unaccounted * (1 - draws.omitted) - lent) / (rows - 1)
