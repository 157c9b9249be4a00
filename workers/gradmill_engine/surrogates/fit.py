"""The surrogate h of a request: a blend of a few fixed priors and, given a past, one fitted prior.

The past competes with the fixed priors on this request's rewards, so one that has gone stale is
outvoted at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.distributions.base import Quantity
from gradmill_engine.surrogates.blend import Blend
from gradmill_engine.surrogates.designs import Design, open_design
from gradmill_engine.surrogates.fixed import FixedFits
from gradmill_engine.surrogates.past import USUAL_VARIANCES, Past, Posterior
from gradmill_protocol.catalog.auto_priors import Stages

# Rows that are only scored are compared with the fitted ones this many pairs at a time.
_PAIRS_AT_ONCE = 2**19
# Without variances from an earlier request, they are fitted to this many rows, in so many updates.
_TUNING_ROWS = 384
_TUNING_UPDATES = 6


class Review(NamedTuple):
    """How the past served one request."""

    variances: Tensor
    """Improved, for the next request."""
    trust: Tensor
    """[B]: the share of h that takes the reward to be unchanged."""
    held_out_without: Tensor
    """[B, fitted rows]: the errors that there would have been without it."""


class Fit(NamedTuple):
    design: Design
    """This request's rows."""
    held_out: Tensor
    """[B, N]: each reward, less what the other rows predict for it."""
    residuals: Tensor
    """[B, N]: f − h."""
    expectation: Quantity
    """Of h."""
    blend: Blend
    """Of the fitted rows, with rewards in units of `scale` [B, 1]."""
    scale: Tensor
    review: Review | None


def fit_surrogate(
    policy: Bernoulli | Categorical,
    samples: Tensor,
    rewards: Tensor,
    omitted: Tensor,
    stages: Stages,
    past: Past | None = None,
    dtype: torch.dtype = torch.float32,
) -> Fit:
    """Fit the first M rows, and only score the rest, whose cost is then linear in their number.

    h is the average, with the weights `omitted` [B, M], of the fits that each leave out one row.
    """
    old, fitted = 0 if past is None else past.known.shape[1], omitted.shape[1]
    if past is not None:
        samples = torch.cat([past.samples.to(samples.dtype), samples], 1)
    everything = open_design(policy, samples)
    design, basis = everything.take(slice(old, None)), everything.take(slice(old + fitted))
    neighbours = past is not None or any(p.variances[3] for stage in stages for p in stage)
    is_square = past is not None or (basis.variables > 1 and bool(stages))
    # Measured from one of them, equal rewards give a gradient of exactly 0.
    reference = rewards[:, :1]
    scale = (rewards[:, :fitted] - reference).abs().amax(1, keepdim=True)
    scale = torch.where(scale > 0, scale, 1.0)
    targets = (rewards - reference) / scale
    if past is not None:
        past = past._replace(rewards=(past.rewards - reference) / scale)

    # The first row's distances give the intercept. Only a factorisation needs the others'.
    listed, new = basis if is_square else basis.take(slice(1)), slice(old, None)
    distances = listed.distances(basis, neighbours=neighbours)
    among_new = distances.part(new, new) if is_square and basis.variables > 1 else None
    fixed = FixedFits(design.take(slice(fitted)), among_new, targets[:, :fitted], stages, dtype)
    posterior = None
    if past is not None:
        posterior = Posterior(distances, past, fixed.spread, dtype)
    from_past = [posterior.candidates(targets[:, :fitted])] if posterior else []
    blend = Blend([*fixed.candidates, *from_past], omitted)
    parts = blend.residuals()
    duals, residuals = fixed.duals(parts), omitted * blend.held_out + parts.sum(1)
    review = None
    if posterior is not None:
        duals = _add_past(duals, posterior, parts, blend.shares)
        without = blend.held_out_among(slice(-2)) * scale
        review = Review(posterior.improved_variances(), blend.shares[:, -2], without)

    first = distances.part(slice(old, old + 1), slice(None))
    intercept = -residuals[:, :1] - first.values(duals)
    held_out = blend.held_out
    if fitted < rewards.shape[1]:
        predictions = _predict(design, slice(fitted, rewards.shape[1]), basis, duals, neighbours)
        misses = targets[:, fitted:] - intercept - predictions
        held_out, residuals = torch.cat([held_out, misses], 1), torch.cat([residuals, misses], 1)
    value, gradient = basis.expectation(duals * scale[..., None], neighbours=neighbours)
    expectation = Quantity(value + (intercept * scale + reference)[:, 0], gradient)
    return Fit(design, held_out * scale, residuals * scale, expectation, blend, scale, review)


def past_of(policy: Bernoulli | Categorical, samples: Tensor, rewards: Tensor) -> Past:
    """Rows [B, H, D] from any source, the most useful first, with a prior fitted to them."""
    known = torch.ones_like(rewards, dtype=torch.bool)
    variances = rewards.new_tensor(USUAL_VARIANCES).expand(len(rewards), -1)
    first = slice(None), slice(_TUNING_ROWS)
    tuning = Past(samples[first], rewards[first], known[first], variances)
    design = open_design(policy, tuning.samples)
    distances, spread = design.distances(design, neighbours=True), design.spread()
    for _ in range(_TUNING_UPDATES):
        variances = Posterior(distances, tuning, spread, torch.float32).improved_variances()
        tuning = tuning._replace(variances=variances)
    return Past(samples, rewards, known, variances)


def expectation_from_past(policy: Bernoulli | Categorical, past: Past) -> Quantity:
    """Of the surrogate that the past alone gives. Nothing corrects it, so it is biased."""
    design = open_design(policy, past.samples)
    distances = design.distances(design, neighbours=True)
    posterior = Posterior(distances, past, design.spread(), torch.float64)
    residuals = posterior.earlier_duals(
        past.rewards.new_ones(len(past.rewards)), past.rewards[:, :0]
    )
    duals = posterior.weights[..., None] * residuals[:, None]
    first = distances.part(slice(1), slice(None))
    intercept = past.rewards[:, 0] - residuals[:, 0] - first.values(duals)[:, 0]
    value, gradient = design.expectation(duals, neighbours=True)
    return Quantity(value + intercept, gradient)


def _add_past(duals: Tensor, posterior: Posterior, residuals: Tensor, shares: Tensor) -> Tensor:
    """[B, parts, H + M], from the fixed priors' duals and the last two candidates, the past's."""
    new = residuals[:, -2:].sum(1)
    earlier = posterior.earlier_duals(shares[:, -2:].sum(1), new)
    own = posterior.weights[..., None] * torch.cat([earlier, new], 1)[:, None]
    return own + pad(duals, (earlier.shape[1], 0))


def _predict(design: Design, rows: slice, basis: Design, duals: Tensor, neighbours: bool) -> Tensor:
    step = max(64, _PAIRS_AT_ONCE // duals[:, 0].numel())
    pieces = (
        design.take(slice(start, start + step)) for start in range(rows.start, rows.stop, step)
    )
    return torch.cat(
        [each.distances(basis, neighbours=neighbours).values(duals) for each in pieces], 1
    )
