"""The kernel surrogate: a few fixed priors on this request's rows, and one fitted to its run.

The run's prior is a Gaussian process conditioned on earlier rows. It competes with the fixed
ones on this request's rewards, so a history that has gone stale is outvoted at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import Categorical
from gradmill_engine.estimators.auto.draws import Draws
from gradmill_engine.estimators.auto.history import LEAST_VARIANCE, USUAL_VARIANCES, Past, Review
from gradmill_engine.surrogates.kernels import expected_slopes, kernel_parts
from gradmill_engine.surrogates.ridge import Family, Fit, average_held_out, blend

# The variances of `kernels.PARTS`: an additive reward, a general one, and a sequence.
_PRIORS = (
    (1.0, 0.0, 0.0, 0.0, 0.0),
    (0.35, 0.4, 0.2, 0.0, 0.05),
    (0.5, 0.01, 0.0, 0.49, 0.0),
)
# Unexplained variance for each unit explained. The first recovers an additive reward to 1e-7.
PENALTIES = (1e-7, 1e-4, 3e-3, 0.03, 0.2, 0.6, 2.0, 6.0, 30.0, 1e4)

# The prior variance of the run's mean reward, and of a jump in it, over the rewards' variance.
_LEVEL_VARIANCE = 100.0
# -2 log of the odds that the reward is what it was a step ago, against any one other candidate.
_PERSISTENCE = -12.0
# How many rows' worth of evidence the usual variances count for.
_PRIOR_ROWS = 1.0
# Added to the diagonal, in proportion, so that rounding cannot make the kernel indefinite.
_ROUNDING = 1e-11
_EPSILON = torch.finfo(torch.float64).eps
_TINY = 1e-300


def fit_kernel(policy: Categorical, draws: Draws, rewards: Tensor) -> Fit:
    parts = kernel_parts(draws.samples, policy.probs.shape[2])
    priors = rewards.new_tensor(_PRIORS)
    result = blend(_fixed_families(policy, parts, priors, rewards), draws.omitted)
    duals = priors.T @ torch.stack(result.duals, 1)
    return result.fit(expected_slopes(policy, draws.samples, duals))


def fit_kernel_with_past(
    policy: Categorical, draws: Draws, rewards: Tensor, past: Past
) -> tuple[Fit, Review]:
    old = past.samples.shape[1]
    samples = torch.cat([past.samples, draws.samples], 1)
    parts = kernel_parts(samples, policy.probs.shape[2])
    priors = rewards.new_tensor(_PRIORS)
    fixed = _fixed_families(policy, parts[..., old:, old:], priors, rewards)
    run = _condition(parts, past)
    targets, noise = rewards - run.prediction, past.variances[:, -1:]
    same_level = Family.of_kernel(run.covariance, targets, noise, has_intercept=False)
    # The likelihood of a family with an intercept leaves out the prior density of its value.
    same_level.handicap = _PERSISTENCE - (2 * torch.pi * _LEVEL_VARIANCE * run.scale).log()
    new_level = Family.of_kernel(run.covariance, targets, noise)
    # A prediction that dwarfs the rewards rounds them away, and leaves targets that look constant.
    rounding = (_EPSILON * run.prediction).square().sum(1)[:, None, None]
    same_level.least_misfit = new_level.least_misfit = rounding + _TINY
    result = blend([same_level, new_level, *fixed], draws.omitted)

    (_, vote), (_, other_vote) = result.leaders[:2]
    share, recent = vote + other_vote, result.duals[0] + result.duals[1]
    earlier = share[:, None] * run.duals - (run.influence @ recent[..., None])[..., 0]
    duals = past.variances[:, :-1, None] * torch.cat([earlier, recent], 1)[:, None]
    duals[..., old:] += priors.T @ torch.stack(result.duals[2:], 1)
    fit = result.fit(expected_slopes(policy, samples, duals))
    without_past, _ = average_held_out(result.alone[2:])
    errors = (draws.risk * torch.stack([without_past, result.held_out]).square()).sum(2)
    gain = (errors[0] + _TINY).log() - (errors[1] + _TINY).log()
    # Equal rewards are fitted perfectly by a constant, yet say nothing against the past.
    trust = torch.where(rewards.diff().any(1), vote, 1.0)
    return fit, Review(run.variances, trust, gain)


def scaled_penalties(policy: Categorical) -> Tensor:
    """[B, C]. Peaked logits show less of a reward's variation, so the grid shrinks with them."""
    variables = policy.probs.shape[1]
    spread = (1 - policy.probs.square().sum(2)).mean(1, keepdim=True) + 1 / variables
    return (spread * spread.new_tensor(PENALTIES)).clamp_(min=PENALTIES[0])


def _fixed_families(
    policy: Categorical, parts: Tensor, priors: Tensor, rewards: Tensor
) -> list[Family]:
    kernels, penalties = torch.einsum("fp,bpij->fbij", priors, parts), scaled_penalties(policy)
    return [Family.of_kernel(kernel, rewards, penalties) for kernel in kernels]


class _Conditioned(NamedTuple):
    """The process given H earlier rows, at this request's N."""

    prediction: Tensor
    covariance: Tensor
    duals: Tensor
    """[B, H]."""
    influence: Tensor
    """[B, H, N]: the weight of each earlier reward in each prediction."""
    scale: Tensor
    """[B, 1, 1]: the variance of the earlier rewards."""
    variances: Tensor
    """Improved, for the next request."""


def _condition(parts: Tensor, past: Past) -> _Conditioned:
    old = past.samples.shape[1]
    known = past.known.double()
    count = known.sum(1, keepdim=True).clamp_(min=1)
    level = (past.rewards * known).sum(1, keepdim=True) / count
    centred = (past.rewards - level) * known
    kernel = (past.variances[:, None, :-1] @ parts.flatten(2)).view_as(parts[:, 0])
    kernel += _LEVEL_VARIANCE
    # An unknown row is cut off from the others, which leaves it a dual of 0.
    kernel[:, :old] *= known[..., None]
    among_old, across = kernel[:, :old, :old].mul_(known[:, None]), kernel[:, :old, old:]
    among_old.diagonal(dim1=1, dim2=2).mul_(1 + _ROUNDING).add_(past.variances[:, -1:])
    factor = torch.linalg.cholesky(among_old)
    sides = torch.cat([centred[..., None], across], 2)
    halfway = torch.linalg.solve_triangular(factor, sides, upper=False)
    solved = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
    duals, explained = solved[..., 0], halfway[..., 1:].mT @ halfway
    precision = torch.cholesky_inverse(factor).mul_(known[:, None])
    return _Conditioned(
        prediction=level + explained[..., 0],
        covariance=kernel[:, old:, old:] - explained[..., 1:],
        duals=duals,
        influence=solved[..., 1:],
        scale=(centred.square().sum(1, keepdim=True) / count + _TINY)[..., None],
        variances=_improve(past.variances, parts, precision, duals, centred, count),
    )


def _improve(
    variances: Tensor,
    parts: Tensor,
    precision: Tensor,
    duals: Tensor,
    centred: Tensor,
    count: Tensor,
) -> Tensor:
    """One of MacKay's updates of the marginal likelihood: each variance becomes the squared size
    of its part of the fit over the degrees of freedom that it uses."""
    old = duals.shape[1]
    unit = (duals * centred).sum(1, keepdim=True) / count + _TINY
    scaled = duals * unit.rsqrt()
    new = parts.shape[2] - old
    padded = pad(scaled, (0, new))[..., None]
    size = (parts.flatten(1, 2) @ padded).view(*parts.shape[:3]) @ padded
    size = torch.cat([size[..., 0], scaled.square().sum(1, keepdim=True)], 1)
    freedom = pad(precision, (0, new, 0, new)).flatten(1)[:, None] @ parts.flatten(2).mT
    freedom = torch.cat([freedom[:, 0], precision.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)], 1)
    size, freedom = variances.square() * size.clamp(min=0), variances * freedom.clamp(min=0)
    usual = variances.new_tensor(USUAL_VARIANCES)
    # The geometric mean lets a variance fall towards 0 as long as the rewards keep asking for it.
    anchor = (usual * variances).sqrt()
    improved = (size + _PRIOR_ROWS * anchor) / (freedom + _PRIOR_ROWS)
    return (improved / improved.sum(1, keepdim=True)).clamp_(min=LEAST_VARIANCE)
