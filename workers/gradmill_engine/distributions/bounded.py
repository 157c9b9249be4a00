"""Reals in an interval: squashed normal and beta variables.

In the engine a sample is the unbounded draw u, and only callers see tanh(u) or sigmoid(u). Near a
bound those round to it, and a score that was computed from them would be biased.
"""

import math
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gradmill_engine.distributions.base import Quantity, per_row
from gradmill_engine.distributions.reals import DEPTH, Normal, Reals, legendre_rule
from gradmill_engine.randomness import Noise
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.layout import Layout


def as_values(samples: Array, layout: Layout, floats: np.dtype[np.floating]) -> Array:
    """The engine's samples [rows, D], as the floats that a caller sees."""
    values, limits = samples.astype(floats), np.finfo(floats)
    for part in layout.parts:
        family = part.layout.family
        draws, own = samples[:, part.variables], values[:, part.variables]
        if family.squash == "tanh":
            own[:] = np.tanh(draws)
        elif family.squash == "sigmoid":
            own[:] = np.minimum(np.exp(-np.logaddexp(0, -draws)), 1 - limits.epsneg)
        if family.positive:
            # The rare sample that underflows must still be positive.
            np.maximum(own, limits.tiny, out=own)
    return values


class TanhNormal(Normal):
    """Squashing changes neither the score nor a KL. The entropy has no closed form."""

    def log_prob(self, samples: Tensor) -> Tensor:
        return super().log_prob(samples) - self._log_stretch(samples).sum(-1)

    def value_slope(self, samples: Tensor) -> Tensor:
        return self._log_stretch(samples).exp_()

    @staticmethod
    def _log_stretch(samples: Tensor) -> Tensor:
        """log(1 - tanh(u)²), in a form that keeps its digits where tanh(u) is nearly ±1."""
        return _log_shares(2 * samples).sum(-1) + math.log(4)


class Beta(Reals):
    """The logits are the two log concentrations, and a draw is the log odds of the value."""

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        concentrations = noise.for_each_draw(self._natural, rows)
        # Gamma(c) is Gamma(c + 1) x U^(1 / c), whose logarithm does not underflow for a small c.
        logs = noise.gamma(concentrations + 1).log_()
        logs -= noise.exponential(rows, self.layout.variables, 2) / concentrations
        return (logs[..., 0] - logs[..., 1]).flatten(1, 2)

    def log_prob(self, samples: Tensor) -> Tensor:
        axes = samples.ndim - 2
        powers = (per_row(self._natural, axes) - 1) * _log_shares(samples)
        return powers.sum((-2, -1)) - per_row(self._log_normalizer.sum(1), axes)

    def score(self, samples: Tensor) -> Tensor:
        axes = samples.ndim - 2
        above_mean = _log_shares(samples) - per_row(self._mean_logs, axes)
        return per_row(self._natural, axes) * above_mean

    def value_slope(self, samples: Tensor) -> Tensor:
        return _log_shares(samples).sum(-1).exp_()

    def velocity(self, samples: Tensor) -> Tensor:
        """du/dθ = ∫ score(t) p(t) / p(u) dt, from u to the end of the tail away from the mode.

        torch's own derivative is a fitted approximation, whose error would be a bias.
        """
        first, second = (c[..., None] for c in self._parameters(self._natural, samples))
        start = samples[..., None]
        away = torch.where(start > (first / second).log(), 1.0, -1.0)
        own = logsigmoid(start), logsigmoid(-start)

        def walk(distances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """That far along the tail: log p(t) / p(u), and the changes in the two log shares."""
            ends = start + away * distances
            rise, fall = logsigmoid(ends).sub_(own[0]), logsigmoid(ends.neg_()).sub_(own[1])
            return torch.addcmul(first * rise, second, fall), rise, fall

        # Bisect for the log of the distance at which the density has fallen by e^-DEPTH.
        reach = torch.full_like(start, 8.0)
        for step in (16, 8, 4, 2, 1, 0.5, 0.25):
            reach -= step * (walk((reach - step).exp_())[0] < -DEPTH)
        # The density bends within a distance of about 1, and a tail may be thousands long, so the
        # nodes are spaced evenly in log(1 + distance).
        length, (nodes, weights) = reach.exp_().log1p_(), legendre_rule(self.device)
        log_ratios, *changes = walk((length * nodes).expm1_())
        density = log_ratios.addcmul_(length, nodes).exp_().mul_(weights)
        moved = torch.stack([change.mul_(density).sum(-1) for change in changes], -1)
        moved *= per_row(self._natural, samples.ndim - 2)
        return away * length * (moved + self.score(samples) * density.sum(-1, keepdim=True))

    def score_slope(self, samples: Tensor) -> Tensor:
        slopes = torch.stack([(-samples).sigmoid(), -samples.sigmoid()], -1)
        return per_row(self._natural, samples.ndim - 2) * slopes

    @property
    def score_scale(self) -> Tensor:
        return self._natural * self._cumulants(2).sqrt()

    @property
    def score_skew(self) -> Tensor:
        return -self._natural * self._cumulants(3) / self._cumulants(2)

    def entropy(self) -> Quantity:
        """Minus the KL from the uniform distribution, whose concentrations are 1."""
        value, gradient = self.kl(type(self)(self.logits.new_zeros(1, 1, 2), self.layout))
        return Quantity(-value, -gradient)

    def kl(self, reference: Self) -> Quantity:
        own = self._natural
        gaps = own - reference._natural
        each = reference._log_normalizer - self._log_normalizer + (gaps * self._mean_logs).sum(2)
        shared = gaps.sum(2, keepdim=True) * own.sum(2, keepdim=True).polygamma(1)
        return Quantity(each.sum(1), own * (gaps * own.polygamma(1) - shared))

    @cached_property
    def _log_normalizer(self) -> Tensor:
        return self._natural.lgamma().sum(2) - self._natural.sum(2).lgamma()

    @cached_property
    def _mean_logs(self) -> Tensor:
        return self._cumulants(1)

    def _cumulants(self, order: int) -> Tensor:
        """[B, D, 2]: of log x and of log(1 - x)."""
        own = self._natural
        return own.polygamma(order - 1) - own.sum(2, keepdim=True).polygamma(order - 1)


def _log_shares(log_odds: Tensor) -> Tensor:
    """log x and log(1 - x) on a new last axis, for x = sigmoid(log_odds)."""
    return logsigmoid(torch.stack([log_odds, -log_odds], -1))
