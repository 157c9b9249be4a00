"""The surrogate h of a request: a blend of a few fixed priors and, given a past, one fitted prior.

The past competes with the fixed priors on this request's rewards, so one that has gone stale loses
its weight at once.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray, as_tensor
from gradmill_engine.distributions import Bernoulli, Choices
from gradmill_engine.distributions.base import Quantity
from gradmill_engine.surrogates.blend import Blend
from gradmill_engine.surrogates.cholesky import panels_of
from gradmill_engine.surrogates.designs.base import Design
from gradmill_engine.surrogates.designs.bits import BitDesign
from gradmill_engine.surrogates.designs.categories import CategoryDesign
from gradmill_engine.surrogates.past import USUAL_VARIANCES, Past, Posterior
from gradmill_engine.surrogates.priors import FixedFits, Stages

# Rows that are only scored are compared with the fitted ones this many pairs at a time.
_PAIRS_AT_ONCE = 2**19
# Without variances from an earlier request, they are fitted to this many rows, in so many updates.
_TUNING_ROWS = 384
_TUNING_UPDATES = 6


class Review(NamedTuple):
    """How the past served one request."""

    variances: Tensor
    """The kernel's variances, refitted for the next request."""
    past_weight: Tensor
    """[B]: the share of h that takes the reward to be unchanged."""
    held_out_without: Tensor
    """[B, fitted rows]: the errors that there would have been without the past."""


class Fit(NamedTuple):
    design: Design
    """This request's rows."""
    held_out: Tensor
    """[B, N]: each reward, less what the other rows predict for it."""
    residuals: Tensor
    """[B, N]: f − h."""
    expectation: Quantity
    """E[h] and its gradient."""
    blend: Blend
    """The regressions on the fitted rows, with rewards in units of `scale` [B, 1]."""
    scale: BackendArray
    review: Review | None


# Here and below: a candidate that overflows is dropped.
@np.errstate(all="ignore")
def fit_surrogate(
    policy: Choices,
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
    backend, xp = policy.backend, policy.backend.xp
    old, (problems, fitted) = 0 if past is None else past.known.shape[1], omitted.shape
    if past is not None:
        samples = torch.cat([past.samples.to(samples.dtype), samples], 1)
    neighbours = past is not None or any(p.variances[3] for stage in stages for p in stage)
    everything = open_design(policy, samples, neighbours=neighbours)
    basis, new = everything.take(slice(old + fitted)), everything.take(slice(old, old + fitted))
    # Measured from one of them, equal rewards give a gradient of exactly 0.
    reference = backend.view(rewards)[:, :1]
    targets = backend.view(rewards) - reference
    scale = xp.amax(abs(targets[:, :fitted]), 1)[:, None]
    scale = xp.where(scale > 0, scale, 1.0)
    targets /= scale

    has_kernel = new.variables > 1 and bool(stages)
    among_new = new.distances(new) if has_kernel or past is not None else None
    fixed = FixedFits(new, among_new if has_kernel else None, targets[:, :fitted], stages, dtype)
    posterior = None
    if past is not None:
        past = past._replace(rewards=as_tensor((backend.view(past.rewards) - reference) / scale))
        posterior = Posterior(panels_of(basis, problems, old), among_new, past, fixed.spread, dtype)
    from_past = [posterior.candidates(targets[:, :fitted])] if posterior else []
    blend = Blend([*fixed.candidates, *from_past], backend.view(omitted))
    parts, held_out = blend.residuals(), blend.held_out
    duals, residuals = fixed.duals(parts), backend.view(omitted) * held_out + parts.sum(1)
    review = None
    if posterior is not None:
        duals = _add_past(duals, posterior, parts, blend.shares)
        weight, without = blend.shares[:, -2], blend.held_out_among(slice(-2)) * scale
        review = Review(posterior.improved_variances(), as_tensor(weight), as_tensor(without))

    # The first row gives the intercept.
    if among_new and past is None:
        first = among_new.part(slice(1), slice(None))
    else:
        first = new.take(slice(1)).distances(basis)
    intercept = -residuals[:, :1] - first.values(duals)
    if fitted < rewards.shape[1]:
        scored = slice(old + fitted, samples.shape[1])
        misses = targets[:, fitted:] - intercept - _predict(everything, scored, basis, duals)
        held_out, residuals = (xp.concatenate([each, misses], 1) for each in (held_out, residuals))
    if fixed.in_float64:
        everything = everything.in_float64()
    value, gradient = everything.take(slice(old + fitted)).expectation(duals * scale[..., None])
    value += (intercept * scale + reference)[:, 0]
    return Fit(
        everything.take(slice(old, None)),
        as_tensor(held_out * scale),
        as_tensor(residuals * scale),
        Quantity(as_tensor(value), as_tensor(gradient)),
        blend,
        scale,
        review,
    )


@np.errstate(all="ignore")
def past_of(policy: Choices, samples: Tensor, rewards: Tensor) -> Past:
    """Rows [B, H, D] from any source, the most useful first, with a prior fitted to them."""
    known = torch.ones_like(rewards, dtype=torch.bool)
    variances = rewards.new_tensor(USUAL_VARIANCES).expand(len(rewards), -1)
    first = slice(None), slice(_TUNING_ROWS)
    tuning = Past(samples[first], rewards[first], known[first], variances)
    design = open_design(policy, tuning.samples, neighbours=True)
    panels, spread = panels_of(design, *tuning.known.shape), design.spread()
    for _ in range(_TUNING_UPDATES):
        variances = Posterior(panels, None, tuning, spread, torch.float32).improved_variances()
        tuning = tuning._replace(variances=variances)
    return Past(samples, rewards, known, variances)


@np.errstate(all="ignore")
def expectation_from_past(policy: Choices, past: Past) -> Quantity:
    """E[h] and its gradient, for h fitted to the past alone. Nothing corrects their bias."""
    design, backend = open_design(policy, past.samples, neighbours=True), policy.backend
    panels, rewards = panels_of(design, *past.known.shape), backend.view(past.rewards)
    posterior = Posterior(panels, None, past, design.spread(), torch.float64)
    residuals = posterior.earlier_duals(backend.full((len(rewards),), 1.0), rewards[:, :0])
    duals = posterior.weights[..., None] * residuals[:, None]
    first = panels[0].part(slice(1), slice(None))
    intercept = rewards[:, 0] - residuals[:, 0] - first.values(duals)[:, 0]
    value, gradient = design.in_float64().expectation(duals)
    return Quantity(as_tensor(value + intercept), as_tensor(gradient))


def open_design(policy: Choices, samples: Tensor, *, neighbours: bool) -> Design:
    """`samples` [B, N, D] may be of any dtype. `neighbours` is whether a prior has that part."""
    if isinstance(policy, Bernoulli):
        return BitDesign(policy, samples, neighbours)
    return CategoryDesign(policy, samples, neighbours)


def _add_past(
    duals: BackendArray, posterior: Posterior, residuals: BackendArray, shares: BackendArray
) -> BackendArray:
    """[B, parts, H + M], from the fixed priors' duals and the last two candidates, the past's."""
    new = residuals[:, -2:].sum(1)
    earlier = posterior.earlier_duals(shares[:, -2:].sum(1), new)
    joined = posterior.backend.xp.concatenate([earlier, new], 1)
    both = posterior.weights[..., None] * joined[:, None]
    both[..., earlier.shape[1] :] += duals
    return both


def _predict(design: Design, rows: slice, basis: Design, duals: BackendArray) -> BackendArray:
    step = max(64, design.backend.at_once(_PAIRS_AT_ONCE) // (len(duals) * duals.shape[2]))
    pieces = (
        design.take(slice(start, start + step)) for start in range(rows.start, rows.stop, step)
    )
    values = [each.distances(basis).values(duals) for each in pieces]
    return design.backend.xp.concatenate(values, 1)
