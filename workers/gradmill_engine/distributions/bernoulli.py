"""Bernoulli variables. Each is the categorical variable with logits (0, θ)."""

from abc import abstractmethod
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gradmill_engine.backend.arrays import as_tensor
from gradmill_engine.distributions.base import Distribution, PowerSums, Quantity, per_row
from gradmill_engine.distributions.categorical import AsCategorical, Categorical
from gradmill_engine.randomness import Noise

_CACHED_VALUES = 2**16


class Bits(Distribution):
    """Variables of 0 or 1, independent or not, whose score is the sample less its mean."""

    @cached_property
    @abstractmethod
    def probs(self) -> Tensor:
        """[B, D]: each variable's chance of being 1."""

    @cached_property
    @abstractmethod
    def complements(self) -> Tensor:
        """1 - p, which keeps its digits when p is nearly 1."""

    @property
    def unseen_mass(self) -> Tensor:
        return self.probs * self.complements

    def score(self, samples: Tensor) -> Tensor:
        axes = samples.ndim - 2
        return torch.where(samples > 0, per_row(self.complements, axes), -per_row(self.probs, axes))

    def power_sums(self, samples: Tensor, weights: Tensor, *, sparse: bool) -> PowerSums:
        if samples.dtype == weights.dtype or not samples.is_cpu:
            return PowerSums(torch.bmm(weights, samples.to(weights.dtype)), None)
        # Bytes are widened a few problems at a time, so that the floats stay in the cache.
        step = max(1, _CACHED_VALUES // samples[0].numel())
        pieces = zip(weights.split(step), samples.split(step), strict=True)
        return PowerSums(torch.cat([torch.bmm(w, s.to(w.dtype)) for w, s in pieces]), None)


class Bernoulli(Bits, AsCategorical):
    @cached_property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @cached_property
    def complements(self) -> Tensor:
        return (-self.logits).sigmoid_()

    @cached_property
    def mode(self) -> Tensor:
        return self.mode_byte.double()

    @cached_property
    def mode_byte(self) -> Tensor:
        return as_tensor(self.backend.astype(self.backend.view(self.logits) > 0, "uint8"))

    @cached_property
    def rare(self) -> Tensor:
        """[B, D]: the chance of the value that is not the mode."""
        return self.logits.abs().neg_().sigmoid_()

    @cached_property
    def categorical(self) -> Categorical:
        pairs = torch.stack([torch.zeros_like(self.logits), self.logits], -1)
        return Categorical(pairs, self.layout)

    def from_categorical(self, gradient: Tensor) -> Tensor:
        """Take a gradient [..., D, 2] of `categorical` to this distribution's."""
        return gradient[..., 1]

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        draws = noise.count_edges_passed(self.complements[..., None], rows)
        return draws.to(torch.float64, memory_format=torch.contiguous_format)

    def sample_compactly(self, noise: Noise, rows: int) -> Tensor:
        return noise.count_edges_passed(self.complements[..., None], rows).byte().contiguous()

    def log_prob(self, samples: Tensor) -> Tensor:
        return logsigmoid((2 * samples - 1) * per_row(self.logits, samples.ndim - 2)).sum(-1)

    def entropy(self) -> Quantity:
        logits = self.logits
        each = self.probs * logsigmoid(logits) + self.complements * logsigmoid(-logits)
        return Quantity(-each.sum(1), -self.probs * self.complements * logits)

    def kl(self, reference: Self) -> Quantity:
        return kl_of_trials(self.logits, reference.logits, 1.0)

    def draw_keys(self, noise: Noise) -> Tensor:
        """A bit's key is its logit plus logistic noise, and its points lie in [0, 1]."""
        return noise.logistic(self.logits.shape[1]).add_(self.logits[:, None])

    def keys_given(self, samples: Tensor, noise: Noise, draws: int) -> tuple[Tensor, Tensor]:
        signs = 2 * samples[:, :, None] - 1
        towards = signs * per_row(self.logits, 2)
        inner = noise.logistic(draws, samples.shape[2]).sub_(logsigmoid(-towards))
        return -signs * logsigmoid(-inner), inner.sigmoid() * towards.sigmoid()

    def harden(self, keys: Tensor) -> Tensor:
        return (keys > 0).double()

    def corners(self, samples: Tensor) -> Tensor:
        return samples

    def soften(self, keys: Tensor) -> Tensor:
        return keys.sigmoid()

    def pull_back(self, points: Tensor, slopes: Tensor) -> Tensor:
        return points * (1 - points) * slopes

    def through_mean(self, slopes: Tensor) -> Tensor:
        return (self.probs * self.complements)[:, None] * slopes

    def through_normalising(self, slopes: Tensor) -> Tensor:
        return slopes

    def score_of_keys(self, keys: Tensor) -> Tensor:
        return torch.tanh((keys - self.logits[:, None]) / 2)


def kl_of_trials(logits: Tensor, reference: Tensor, trials: float) -> Quantity:
    """For logits [B, D] of the chance of success, with `trials` independent trials of each."""
    success, failure = logits.sigmoid(), (-logits).sigmoid()
    each = success * (logsigmoid(logits) - logsigmoid(reference))
    each += failure * (logsigmoid(-logits) - logsigmoid(-reference))
    return Quantity(trials * each.sum(1), trials * success * failure * (logits - reference))
