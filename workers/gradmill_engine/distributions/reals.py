"""Normal and gamma variables. Logits are [B, D, 2], and so is the score of each sample."""

import math
from abc import abstractmethod
from functools import cache, cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.distributions.base import Distribution, Quantity, per_row, tail_score
from gradmill_engine.randomness import Noise
from gradmill_protocol.catalog.costs import GAMMA_NODES

# A tail's integral stops where the integrand has fallen by e^-30.
DEPTH = 30.0


class Reals(Distribution):
    @abstractmethod
    def velocity(self, samples: Tensor) -> Tensor:
        """[B, ..., D, 2]: the derivative of each sample, held at its quantile, by its logits."""

    @abstractmethod
    def score_slope(self, samples: Tensor) -> Tensor:
        """[B, ..., D, 2]: the derivative of the score by the sample."""

    @property
    @abstractmethod
    def score_scale(self) -> Tensor:
        """[B, D, 2]: the standard deviation of the score."""

    @property
    @abstractmethod
    def score_skew(self) -> Tensor:
        """[B, D, 2], as `tail_score` takes it."""

    def value_slope(self, samples: Tensor) -> Tensor:
        """[B, ..., D]: the derivative of the value that a caller sees, by the sample."""
        return torch.ones_like(samples)

    def unseen_score(self, share: Tensor) -> Tensor:
        return tail_score(self.score_scale, self.score_skew, share)

    @cached_property
    def _natural(self) -> Tensor:
        """[B, D, 2]: the parameters, where both logits are their logarithms."""
        return self.logits.exp()

    def _parameters(self, both: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
        return per_row(both, samples.ndim - 2).unbind(-1)

    @staticmethod
    def _summed(each: Tensor, *slopes: Tensor) -> Quantity:
        """From each variable's term [B, D], and its derivatives by the variable's two logits."""
        return Quantity(each.sum(1), torch.stack(slopes, -1))


class Normal(Reals):
    """The logits are the mean and the log standard deviation."""

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        standard = noise.normal(rows, self.layout.variables).flatten(1, 2)
        mean, log_scale = self._parameters(self.logits, standard)
        return standard.mul_(log_scale.exp()).add_(mean)

    def log_prob(self, samples: Tensor) -> Tensor:
        standard, scale = self._standardise(samples)
        return -(standard.square() / 2 + scale.log() + math.log(2 * math.pi) / 2).sum(-1)

    def score(self, samples: Tensor) -> Tensor:
        standard, scale = self._standardise(samples)
        return torch.stack([standard / scale, standard.square() - 1], -1)

    def velocity(self, samples: Tensor) -> Tensor:
        mean, _ = self._parameters(self.logits, samples)
        return torch.stack([torch.ones_like(samples), samples - mean], -1)

    def score_slope(self, samples: Tensor) -> Tensor:
        standard, scale = self._standardise(samples)
        return torch.stack([scale.pow(-2).expand_as(standard), 2 * standard / scale], -1)

    @property
    def score_scale(self) -> Tensor:
        precision = (-self.logits[..., 1]).exp()
        return torch.stack([precision, torch.full_like(precision, math.sqrt(2))], -1)

    def entropy(self) -> Quantity:
        log_scale = self.logits[..., 1]
        each = log_scale + math.log(2 * math.pi * math.e) / 2
        return self._summed(each, torch.zeros_like(each), torch.ones_like(each))

    def kl(self, reference: Self) -> Quantity:
        shift, log_ratio = (self.logits - reference.logits).unbind(-1)
        precision = (-reference.logits[..., 1]).exp()
        standard, excess = shift * precision, torch.expm1(2 * log_ratio)
        each = (standard.square() + excess) / 2 - log_ratio
        return self._summed(each, standard * precision, excess)

    @property
    def score_skew(self) -> Tensor:
        symmetric = torch.zeros_like(self.logits[..., 0])
        return torch.stack([symmetric, symmetric + 4], -1)

    def _standardise(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_scale = self._parameters(self.logits, samples)
        scale = log_scale.exp()
        return (samples - mean) / scale, scale


class Gamma(Reals):
    """The logits are the log concentration and the log rate."""

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        concentration, rate = noise.for_each_draw(self._natural, rows).unbind(-1)
        samples = noise.gamma(concentration).div_(rate)
        return samples.clamp_(min=torch.finfo(torch.float64).tiny).flatten(1, 2)

    def log_prob(self, samples: Tensor) -> Tensor:
        concentration, rate = self._parameters(self._natural, samples)
        power = concentration * self._log_standard(samples) - samples.log()
        return (power - rate * samples - concentration.lgamma()).sum(-1)

    def score(self, samples: Tensor) -> Tensor:
        concentration, rate = self._parameters(self._natural, samples)
        above_mean = self._log_standard(samples) - concentration.digamma()
        return torch.stack([concentration * above_mean, concentration - rate * samples], -1)

    def velocity(self, samples: Tensor) -> Tensor:
        concentration, _ = self._parameters(self._natural, samples)
        slope = log_gamma_slope(concentration, self._log_standard(samples))
        return torch.stack([samples * (concentration * slope), -samples], -1)

    def score_slope(self, samples: Tensor) -> Tensor:
        concentration, rate = self._parameters(self._natural, samples)
        return torch.stack([concentration / samples, -rate.expand_as(samples)], -1)

    @property
    def score_scale(self) -> Tensor:
        concentration = self._natural[..., 0]
        spread_of_log = concentration.polygamma(1).sqrt()
        return torch.stack([concentration * spread_of_log, concentration.sqrt()], -1)

    def entropy(self) -> Quantity:
        shape, log_rate = self._natural[..., 0], self.logits[..., 1]
        each = shape - log_rate + shape.lgamma() + (1 - shape) * shape.digamma()
        by_shape = shape * (1 + (1 - shape) * shape.polygamma(1))
        return self._summed(each, by_shape, torch.full_like(each, -1.0))

    def kl(self, reference: Self) -> Quantity:
        shape, other = self._natural[..., 0], reference._natural[..., 0]
        log_ratio = reference.logits[..., 1] - self.logits[..., 1]
        gap, excess = shape - other, shape * torch.expm1(log_ratio)
        each = gap * shape.digamma() - shape.lgamma() + other.lgamma() - other * log_ratio + excess
        return self._summed(each, shape * gap * shape.polygamma(1) + excess, -gap - excess)

    @property
    def score_skew(self) -> Tensor:
        concentration = self._natural[..., 0]
        of_log = -concentration * concentration.polygamma(2) / concentration.polygamma(1)
        return torch.stack([of_log, torch.full_like(of_log, 2.0)], -1)

    def _log_standard(self, samples: Tensor) -> Tensor:
        """The log of each sample at a rate of 1. The product itself could underflow."""
        return samples.log() + self._parameters(self.logits, samples)[1]


def log_gamma_slope(concentration: Tensor, log_x: Tensor) -> Tensor:
    """How a gamma sample moves with its concentration α while its quantile is held.

    For x of rate 1, d log x / dα = -(∂CDF/∂α) / (x pdf). Integrating over the tail that lies away
    from the mean of log x, with t = x e^(±s), leaves a positive integrand:

        ∫ exp(±α s - x (e^(±s) - 1)) (|log x - ψ(α)| + s) ds,  over s > 0.

    torch's own derivative is a fitted approximation, whose error would be a bias.
    """
    x, above_mean = log_x.exp(), log_x - concentration.digamma()
    # Chernoff bounds on the two tails say how far that is.
    bulk = torch.maximum(x, concentration)
    upwards = (bulk + (2 * DEPTH * bulk).sqrt() + DEPTH).log() - log_x
    ratio = DEPTH / concentration
    downwards = (ratio + (ratio * (ratio + 8)).sqrt()) / 2
    end = torch.where(above_mean > 0, upwards, -downwards)[..., None]
    nodes, weights = legendre_rule(log_x.device)
    steps = end * nodes
    density = (concentration[..., None] * steps).sub_(steps.expm1().mul_(x[..., None])).exp_()
    return density.mul_(steps.add_(above_mean[..., None])) @ weights * end[..., 0]


@cache
def legendre_rule(device: torch.device) -> tuple[Tensor, Tensor]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(GAMMA_NODES)
    return torch.tensor((nodes + 1) / 2, device=device), torch.tensor(weights / 2, device=device)
