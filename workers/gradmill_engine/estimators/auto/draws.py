"""Two ways to choose rows, described by the same few weights so that one `tell` serves both."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradmill_engine.distributions import Categorical
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.estimators.parts.race import run_race
from gradmill_engine.randomness.noise import Noise

# The share of tilted draws that are left as the policy drew them. No weight exceeds its inverse.
_PLAIN_SHARE = 0.2
_TINY = 1e-300


class Draws(NamedTuple):
    """With h the surrogate and e_i the error at row i of the surrogate fitted without that row,

        gradient = ∇E[h] + Σ_i (own_i (f_i − h(x_i)) + others_i e_i) score(x_i).

    All but `samples` and `effort` are [B, N].
    """

    samples: Tensor
    """[B, N, D] category indices."""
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


def race(policy: Categorical, noise: Noise, rows: int) -> Draws:
    """Distinct outcomes. Given the others' arrival times, x is in with chance π = 1 − exp(−p τ).

    In or out, x is then predicted from the first `rows` − 1 of the others, so h omits the last
    arrival. Where the support runs out, the spare rows repeat the first and weigh nothing.
    """
    result = run_race(policy.log_probs, noise, rows)
    samples, log_probs = result.samples[:, 0], result.log_probs[:, 0]
    real = log_probs > -torch.inf
    rate = (log_probs + result.log_cutoff).exp().clamp_(_TINY, 1e3)
    # p / π − p, written so that it holds when p underflows and when τ is infinite.
    others = torch.where(real, (-result.log_cutoff).exp() * rate / torch.expm1(rate), 0.0)
    own = log_probs.exp()
    omitted = torch.zeros_like(own)
    omitted[:, -1] = 1
    samples = torch.where(real[..., None], samples, samples[:, :1])
    risk = others * (own + others)
    return Draws(samples, own, others, omitted, risk, result.log_cutoff[:, 0].exp())


def tilted(policy: Categorical, noise: Noise, rows: int) -> Draws:
    """Independent draws from q ∝ p (c + |score|²), which is p itself at uniform logits.

    At peaked logits most plain draws are the mode, whose score is nearly 0. |score|² is a sum over
    the variables, so q is a mixture: draw from p, then draw one variable again by p |score|².
    """
    probs = policy.probs
    variables, categories = probs.shape[1:]
    lengths = squared_scores(policy)
    masses = (probs * lengths).flatten(1)[:, None]
    typical = masses.sum(2).clamp_(min=_TINY)
    samples = policy.sample(noise, rows)
    level, coin = noise.uniform(rows, 2)[:, 0].split(1, dim=2)
    # Where a mask leaves one outcome, every score is 0 and there is nothing to tilt towards.
    moves = typical > _TINY
    entry = invert_cdf(torch.where(moves[..., None], masses / typical[..., None], 1.0), level)
    redrawn = (coin > _PLAIN_SHARE) & moves[..., None]
    redrawn = redrawn & (entry // categories == torch.arange(variables, device=probs.device))
    samples = torch.where(redrawn, entry % categories, samples)

    def tilt(length: Tensor) -> Tensor:
        return torch.where(moves, _PLAIN_SHARE + (1 - _PLAIN_SHARE) * length / typical, 1.0)

    others = 1 / (rows * tilt(policy.lookup(lengths, samples).sum(2)))
    omitted = torch.full_like(others, 1 / rows)
    effort = rows * tilt(typical + 1)[:, 0]
    return Draws(samples, torch.zeros_like(others), others, omitted, others.square(), effort)


def squared_scores(policy: Categorical) -> Tensor:
    """[B, D, K]: the squared length of a variable's score at each of its categories."""
    mode = policy.mode[..., None]
    # The mode's entry is summed from the other categories, or it would cancel to 0.
    rest = policy.probs.scatter(2, mode, 0.0)
    at_mode = rest.sum(2, keepdim=True).square() + rest.square().sum(2, keepdim=True)
    lengths = 1 - 2 * policy.probs + policy.probs.square().sum(2, keepdim=True)
    return lengths.scatter_(2, mode, at_mode)


def reward_weights(draws: Draws) -> Tensor:
    """[B, N] weights that sum to 1 and give E[f] without bias, for any f.

    They are the gradient's formula with 1 for the score and the other rows' mean for h. Plain
    importance weights do not sum to 1, so a reward's offset would become noise.
    """
    rows = draws.own.shape[1]
    unaccounted = 1 - draws.own.sum(1, keepdim=True)
    lent = draws.others.sum(1, keepdim=True) - draws.others
    return draws.own + draws.others + (unaccounted * (1 - draws.omitted) - lent) / (rows - 1)
