"""The surrogate reward of LAX and RELAX: a linear function plus one small hidden layer.

It never calls the reward. Its size is bounded, since its weights travel with every request: large
problems get fewer hidden units, then none, and at last features share their linear weights.
"""

import math

import torch
from torch import Tensor

from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.estimators.parts.relaxation import relaxation_of
from gradmill_engine.estimators.parts.training import learner
from gradmill_protocol.catalog.costs import HIDDEN_UNITS
from gradmill_protocol.work.layout import Layout

_MOST_LINEAR_WEIGHTS = 2**13
_MOST_HIDDEN_WEIGHTS = 2**11


def evaluate(weights: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The value at features [..., P], whose length is about 1, and the slope there."""
    count = features.shape[-1]
    linear, outer, biases, inner = weights.split(_sizes(count))
    linear, inner = linear.repeat(-(-count // len(linear)))[:count], inner.view(len(outer), count)
    outer = outer / HIDDEN_UNITS**0.5
    hidden = torch.tanh(features @ inner.T + biases)
    values = features @ linear + (hidden - biases.tanh()) @ outer
    return values, linear + ((1 - hidden.square()) * outer) @ inner


def evaluate_keys(
    distribution: Categorical | Bernoulli, weights: Tensor, keys: Tensor, tau: Tensor
) -> tuple[Tensor, Tensor]:
    """The value at softmax(keys / τ) and its slope by the keys, for keys [B, N, *E]."""
    relaxation = relaxation_of(distribution)
    points = relaxation.soften(keys * tau.reciprocal())
    # A reward's spread and this length shrink together as a policy grows certain, so weights that
    # were right stay right. The 1 is for relaxed points, which stray even then.
    length = (distribution.unseen_mass.flatten(1).sum(1) + 1).sqrt()[:, None, None]
    values, slopes = evaluate(weights, (points - distribution.probs[:, None]).flatten(2) / length)
    return values, relaxation.pull_back(points, (slopes / (length * tau)).view_as(points))


def _sizes(features: int) -> list[int]:
    units = min(HIDDEN_UNITS, _MOST_HIDDEN_WEIGHTS // features)
    return [min(features, _MOST_LINEAR_WEIGHTS), units, units, units * features]


def _initial_weights(layout: Layout) -> Tensor:
    """The output starts at 0. The hidden layer is the same random one in every run."""
    linear, outer, biases, inner = _sizes(layout.parameters)
    hidden = torch.randn(biases + inner, generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.zeros(linear + outer), hidden * math.sqrt(0.5)])


# With a gain of at most 1, a surrogate that does harm is turned down while it goes on training.
LEARNER = learner([1.0], _initial_weights, gain_range=(0.0, 1.0))
