"""The variance of the estimate, and how far off an undrawn outcome may be."""

import torch
from torch import Tensor

from gradmill_engine.distributions import Categorical
from gradmill_engine.estimators.auto.draws import Draws
from gradmill_engine.estimators.auto.history import Past
from gradmill_engine.surrogates.ridge import Family, Fit

# A few large errors make up most of an entry's variance, so it is known far less well than the
# number of rows suggests. Student's t gets at most this many degrees of freedom.
MOST_DEGREES = 12

# Pairs are summed among this many rows, while their scores have at most this many entries.
_MOST_PAIRED_ROWS = 1024
_MOST_SCORE_ENTRIES = 2**22


def variance_of_rows(policy: Categorical, draws: Draws, fit: Fit) -> Tensor:
    """[B, D, K]: Σ_i risk_i e_i² score_i², where a squared score is (1 − p)² if drawn, else p²."""
    probs, mode = policy.probs, policy.mode[..., None]
    weights = draws.risk * fit.held_out.square()
    drawn = policy.power_sums(draws.samples, weights[:, None], sparse=False).linear[:, 0]
    # For the mode, the difference is summed from the other categories, or it would cancel.
    missed = weights.sum(1)[:, None, None] - drawn
    missed.scatter_(2, mode, drawn.scatter(2, mode, 0.0).sum(2, keepdim=True))
    return drawn * _complements(policy).square() + missed.clamp_(min=0) * probs.square()


def covariance_of_pairs(policy: Categorical, draws: Draws, fit: Fit) -> Tensor | float:
    """Σ_{i≠j} others_i others_j Δ_ij Δ_ji score_i score_j; Δ_ij is what e_i owes to row j.

    Two rows that alone show some effect predict each other, so both have no error, although the
    effect was nearly missed. Where the surrogate fits closely, that is half of the variance.
    """
    if not fit.leaders:
        return 0.0
    # The leverages sum to the size of the basis, so no more rows than twice that reach a half.
    columns = max(family.basis.shape[2] for family, _ in fit.leaders)
    count = min(draws.others.shape[1], 2 * columns, _MOST_PAIRED_ROWS)
    count = min(count, _MOST_SCORE_ENTRIES // policy.probs[0].numel())
    if count < 2:
        return 0.0
    leverage = sum(share[:, None] * family.leverage()[:, 0] for family, share in fit.leaders)
    rows = (draws.others * leverage).topk(count).indices
    owed = sum(share[:, None, None] * _owed(family, rows) for family, share in fit.leaders)
    owed = owed * draws.others.gather(1, rows)[..., None]
    return _paired_scores(policy, draws.samples.take_along_dim(rows[..., None], 1), owed * owed.mT)


def large_error(draws: Draws, fit: Fit) -> Tensor:
    """[B]. The fourth-power mean is 1.3 standard deviations of normal errors, and leans towards
    the largest where errors are rare."""
    largest = fit.held_out.abs().amax(1)
    mean = (draws.others * (fit.held_out / largest[:, None]) ** 4).sum(1) / draws.others.sum(1)
    return largest * mean.nan_to_num_(1.0).pow_(0.25)


def unknown_effect(policy: Categorical, draws: Draws, rewards: Tensor, past: Past | None) -> Tensor:
    """[B, D, K]: what the categories that no row shows may do to each entry, in the units of
    `large_error`. However well the others are fitted, their effects are as large as any."""
    probs, rows = policy.probs, rewards.shape[1]
    indices = draws.samples.mT
    counts = torch.zeros_like(probs).scatter_add_(2, indices, probs.new_ones(indices.shape))
    # An effect is the difference between two categories. At a typical size of 1, independent
    # effects would give the rewards this variance.
    variety = (1 - (counts / rows).square().sum(2)).sum(1) / 2
    effect = torch.where(variety > 0, rewards.var(1, correction=0) / variety, 0.0).sqrt()
    if past is not None:
        known = past.known.double()[:, None].expand(-1, probs.shape[1], -1)
        counts.scatter_add_(2, past.samples.mT, known)
    undrawn = probs * (counts == 0)
    moved = torch.where(counts == 0, policy.unseen_mass, probs * undrawn.sum(2, keepdim=True))
    allowed_for = torch.minimum(policy.unseen_mass, 1 / draws.effort[:, None, None])
    return effect[:, None, None] * (moved / allowed_for).nan_to_num_(0.0).clamp_(max=1)


def _complements(policy: Categorical) -> Tensor:
    """1 − p, with the mode's summed from the other categories so that it keeps its digits."""
    probs, mode = policy.probs, policy.mode[..., None]
    return (1 - probs).scatter_(2, mode, probs.scatter(2, mode, 0.0).sum(2, keepdim=True))


def _paired_scores(policy: Categorical, samples: Tensor, weights: Tensor) -> Tensor:
    """[B, D, K]: Σ_ij weights_ij score_i score_j. A category that no row took scores −p in all
    of them, so only as many categories as there are rows need scores of their own."""
    probs = policy.probs
    taken = torch.zeros_like(probs).scatter_(2, samples.mT, 1.0)
    columns = taken.topk(min(probs.shape[2], samples.shape[1])).indices
    hit, miss = (table.gather(2, columns)[:, None] for table in (_complements(policy), probs))
    scores = torch.where(samples[..., None] == columns[:, None], hit, -miss).flatten(2)
    sums = (weights @ scores * scores).sum(1).view_as(columns)
    return (probs.square() * weights.sum((1, 2))[:, None, None]).scatter_(2, columns, sums)


def _owed(family: Family, rows: Tensor) -> Tensor:
    """[B, rows, rows]: how much row i's held-out error changes when row j is left out as well."""
    basis = family.basis.take_along_dim(rows[..., None], 1)
    influence = (basis * family.shrinkage()) @ basis.mT
    influence += family.has_intercept / family.basis.shape[1]
    slack = 1 - influence.diagonal(dim1=1, dim2=2)
    residuals = family.solve(family.targets[:, None])[0][:, 0].gather(1, rows)
    determinant = slack[..., None] * slack[:, None] - influence.square()
    without_both = (
        residuals[..., None] * slack[:, None] + influence * residuals[:, None]
    ) / determinant
    owed = without_both - (residuals / slack)[..., None]
    owed.diagonal(dim1=1, dim2=2).zero_()
    return torch.where(determinant > 0, owed, 0.0)
