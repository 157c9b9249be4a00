"""Bernoulli variables. Each is the categorical variable with logits (0, θ)."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gradmill_engine.distributions.base import Distribution, PowerSums, per_row
from gradmill_engine.distributions.categorical import Categorical
from gradmill_engine.randomness.noise import Noise


class Bernoulli(Distribution):
    @cached_property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @cached_property
    def complements(self) -> Tensor:
        """1 - p, which keeps its digits when p is nearly 1."""
        return (-self.logits).sigmoid_()

    @cached_property
    def mode(self) -> Tensor:
        return (self.logits > 0).double()

    @property
    def unseen_mass(self) -> Tensor:
        return self.probs * self.complements

    def as_categorical(self) -> Categorical:
        return self._categorical

    def from_categorical(self, gradient: Tensor) -> Tensor:
        """Take a gradient [..., D, 2] of `as_categorical()` to this distribution's."""
        return gradient[..., 1]

    def from_indices(self, samples: Tensor) -> Tensor:
        """Take samples of `as_categorical()` to this distribution's."""
        return samples.double()

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        draws = noise.count_edges_passed(self.complements[..., None], rows)
        return draws.to(torch.float64, memory_format=torch.contiguous_format)

    def log_prob(self, samples: Tensor) -> Tensor:
        return logsigmoid((2 * samples - 1) * per_row(self.logits, samples.ndim - 2)).sum(-1)

    def score(self, samples: Tensor) -> Tensor:
        axes = samples.ndim - 2
        return torch.where(samples > 0, per_row(self.complements, axes), -per_row(self.probs, axes))

    def power_sums(self, samples: Tensor, weights: Tensor, *, sparse: bool) -> PowerSums:
        return PowerSums(torch.bmm(weights, samples), None)

    @cached_property
    def _categorical(self) -> Categorical:
        pairs = torch.stack([torch.zeros_like(self.logits), self.logits], -1)
        return Categorical(pairs, self.layout)
