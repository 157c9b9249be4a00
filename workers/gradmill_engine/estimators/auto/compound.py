"""Carrying the surrogate of independent choices over to a subset or a mixed problem.

A subset's h gives each item a value. A mixed problem's h is the usual one, of its categorical and
Bernoulli parts x. With e_i the error at row i of the h that was fitted without that row,

    gradient for x = ∇E[h] + mean e_i score(x_i),    for another part z = mean e_i score(z_i).

That h(x_i) is independent of z_i, so for z it is a baseline, and takes out the noise of x.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import (
    Bernoulli,
    Categorical,
    Choices,
    Distribution,
    Mixed,
    Subset,
)
from gradmill_engine.distributions.mixed import join
from gradmill_engine.estimators.auto.weighted_sample import WeightedSample
from gradmill_engine.interface import Summary
from gradmill_engine.reductions import SampleMean
from gradmill_engine.surrogates.fit import Fit
from gradmill_protocol.catalog.auto_costs import fitted_layout

# Log odds whose probability is 0 or 1 in float64.
_CERTAIN = 800.0


def as_choices(distribution: Distribution, samples: Tensor) -> tuple[Choices, Tensor]:
    """The variables that the surrogate sees, and their values in `samples`."""
    if isinstance(distribution, Choices):
        return distribution, samples
    layout = fitted_layout(distribution.layout)
    assert layout is not None
    if isinstance(distribution, Subset):
        odds = distribution.probs.log() - distribution.complements.log()
        return Bernoulli(odds.clamp_(-_CERTAIN, _CERTAIN), layout), samples
    assert isinstance(distribution, Mixed)
    parts = [
        (part, values) for part, values in distribution.split(samples) if isinstance(part, Choices)
    ]
    choices: Choices
    if layout.family.is_bit:
        choices = Bernoulli(torch.cat([part.logits for part, _ in parts], 1), layout)
    else:
        tables = (part.categorical.logits for part, _ in parts)
        padded = [pad(t, (0, layout.categories - t.shape[2]), value=-torch.inf) for t in tables]
        choices = Categorical(torch.cat(padded, 1), layout)
    return choices, torch.cat([choices.as_samples(values) for _, values in parts], 2)


def adapt_to_subset(
    summary: Summary, subset: Subset, bits: Choices, draws: WeightedSample, fit: Fit
) -> None:
    """Independent bits with the items' chances have the same scores, and give a linear h the same
    mean. Only its gradient differs: each value times a variance for them, a covariance here."""
    errors = draws.exact_mass * fit.residuals + draws.sampled_weight * fit.held_out
    correction = bits.weighted_score(bits.as_samples(draws.samples), errors)
    values = ((summary.gradient - correction) / bits.unseen_mass).nan_to_num_(0.0, 0.0, 0.0)
    summary.gradient = subset.covariance_with(values) + correction


def adapt_to_mixed(summary: Summary, mixed: Mixed, samples: Tensor, fit: Fit) -> None:
    unseen = [
        SampleMean.of_scores(part, values[:, :, None], fit.held_out[..., None])
        for part, values in mixed.split(samples)
        if not isinstance(part, Choices)
    ]
    assert summary.variance is not None
    summary.gradient = as_logits(mixed, summary.gradient, (each.mean for each in unseen))
    summary.variance = as_logits(mixed, summary.variance, (each.variance for each in unseen))


def as_logits(mixed: Mixed, fitted: Tensor, unseen: Iterator[Tensor] | None = None) -> Tensor:
    """[B, logits], from figures for the variables of `as_choices`, and from those of each part
    that the surrogate does not see, which are 0 by default."""
    pieces, first = [], 0
    for part in mixed.parts:
        if isinstance(part, Choices):
            own = fitted[:, first : (first := first + part.layout.variables)]
            categories = slice(part.layout.categories)
            pieces.append(own if own.ndim == 2 else part.from_categorical(own[..., categories]))
        else:
            pieces.append(next(unseen) if unseen else torch.zeros_like(part.logits))
    return join(pieces)
