"""A surrogate for each column of terms, over the variables of its own scope.

The fits of scopes of about one size are one batch. A smaller scope is padded with variables that
have only one value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import as_tensor
from gradmill_engine.backend.devices import to_device
from gradmill_engine.distributions import Bernoulli, Choices, Distribution, Mixed
from gradmill_engine.distributions.base import per_entry
from gradmill_engine.estimators.auto import compound
from gradmill_engine.estimators.auto.estimator import dtype_of_fits
from gradmill_engine.estimators.auto.recipes import Recipe
from gradmill_engine.estimators.auto.weighted_sample import WeightedSample, covariance_of_pairs
from gradmill_engine.estimators.credit.scopes import Scopes
from gradmill_engine.surrogates.fit import fit_surrogate
from gradmill_engine.surrogates.priors import choose_priors
from gradmill_protocol.catalog.auto_costs import narrowed
from gradmill_protocol.wire.tensors import Array

# One batch of fits holds about this many numbers.
_VALUES_AT_ONCE = 2**20
_IMPOSSIBLE = -1e9


class ColumnFits(NamedTuple):
    held_out: Tensor
    """[B, N, columns]: each value, less what the other rows predict for it."""
    residuals: Tensor
    """[B, N, columns]: each value, less its surrogate's."""
    credited: Tensor | float
    """[B, logits]: the surrogates' exact gradient, with each pair's weight."""
    whole: Tensor | float
    """The same with weights of 1."""
    covariance: Tensor | float
    """[B, 1]: what rows that predict each other add to the gradient's variance."""


def fit_columns(
    recipe: Recipe,
    distribution: Distribution,
    draws: WeightedSample,
    values: Tensor,
    omitted: Tensor,
    scopes: Scopes,
) -> ColumnFits:
    """`values` is [B, N, columns], and `omitted` is as in `fit_surrogate`."""
    # A column without a surrogate is predicted by the mean of the other fitted rows.
    values, fitted = values - values[:, :1], omitted.shape[1]
    centred = values - values[:, :fitted].mean(1, keepdim=True)
    residuals = centred + omitted[:, None] @ centred[:, :fitted] / (fitted - 1)
    held_out = torch.cat([centred[:, :fitted] * (fitted / (fitted - 1)), residuals[:, fitted:]], 1)
    if recipe.surrogate == "constant":
        return ColumnFits(held_out, residuals, 0.0, 0.0, 0.0)

    policy, samples = compound.as_choices(distribution, draws.samples)
    (problems, rows, variables), device = samples.shape, samples.device
    logits = torch.cat([policy.logits, _certain_variable(policy)], 1)
    samples = torch.cat([samples, samples.new_zeros(problems, rows, 1)], 2)
    gradients = logits.new_zeros(2, *logits.shape)
    covariance, dtype = logits.new_zeros(problems, 1), dtype_of_fits(recipe, draws)
    place_of_unit = _places_among_choices(distribution)
    for listed, units in _batches(
        scopes, place_of_unit >= 0, problems * (fitted**2 + rows), rows * problems
    ):
        places = np.where(units >= 0, place_of_unit[units], variables)
        (count, width), own = places.shape, to_device(places, device)
        columns, layout = to_device(listed, device), narrowed(policy.layout, width)
        effects = recipe.effects * float((units >= 0).sum(1).mean()) / variables
        fit = fit_surrogate(
            type(policy)(logits[:, own].flatten(0, 1), layout),
            samples[:, :, own].movedim(2, 1).flatten(0, 1),
            values[:, :, columns].mT.flatten(0, 1),
            omitted.repeat_interleave(count, 0),
            choose_priors(fitted, width, layout.categories, effects),
            dtype=dtype,
        )
        held_out[:, :, columns] = fit.held_out.view(problems, count, rows).mT
        residuals[:, :, columns] = fit.residuals.view(problems, count, rows).mT
        weights = policy.backend.view(draws.sampled_weight.repeat_interleave(count, 0))
        pairs = policy.backend.finite_or(covariance_of_pairs(weights, fit), 0.0)
        covariance += as_tensor(pairs).view(problems, count).sum(1, keepdim=True)
        slopes = fit.expectation.gradient.reshape(problems, count * width, *logits.shape[2:])
        gradients[1].index_add_(1, own.flatten(), slopes)
        if scopes.weights is not None:
            shares = scopes.weights[columns[:, None], to_device(units, device)].view(1, -1)
            slopes = slopes * per_entry(shares, slopes)
        gradients[0].index_add_(1, own.flatten(), slopes)
    credited, whole = (
        compound.as_logits(distribution, each)
        if isinstance(distribution, Mixed)
        else each.flatten(1)
        for each in gradients[:, :, :-1]
    )
    return ColumnFits(held_out, residuals, credited, whole, covariance)


def _batches(
    scopes: Scopes, is_choice: Array, fixed: int, per_variable: int
) -> Iterator[tuple[Array, Array]]:
    """Some columns [C], and the units that their surrogates see [C, width], padded with -1. A fit
    holds `fixed` numbers, and `per_variable` more for each of those."""
    members = scopes.members[kept := is_choice[scopes.members]]
    sizes = np.bincount(scopes.columns[kept], minlength=len(scopes.sizes))
    starts, classes = sizes.cumsum() - sizes, np.frexp(sizes - 0.5)[1]
    for size_class in np.unique(classes[sizes > 0]):
        alike = np.flatnonzero((classes == size_class) & (sizes > 0))
        offsets = np.arange(width := sizes[alike].max())
        step = max(1, _VALUES_AT_ONCE // (fixed + per_variable * width))
        for columns in np.split(alike, range(step, len(alike), step)):
            listed = members.take(starts[columns, None] + offsets, mode="clip")
            yield columns, np.where(offsets < sizes[columns, None], listed, -1)


def _certain_variable(policy: Choices) -> Tensor:
    """The logits of one more variable, which is always 0."""
    logits = torch.full_like(policy.logits[:, :1], _IMPOSSIBLE)
    if not isinstance(policy, Bernoulli):
        logits[..., 0] = 0.0
    return logits


def _places_among_choices(distribution: Distribution) -> Array:
    """For each unit, its place among the variables of `compound.as_choices`, or -1."""
    parts = [part.layout for part in distribution.layout.parts]
    units = [1 if part.family.coupled else part.variables for part in parts]
    is_choice = np.repeat([part.family.is_choice for part in parts], units)
    return np.where(is_choice, is_choice.cumsum() - 1, -1)
