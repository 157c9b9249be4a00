"""Counts, by what `torch.distributions` calls `logits`. A Poisson variable takes its log rate."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gradmill_engine.distributions.base import Distribution, Quantity, per_row, tail_score
from gradmill_engine.distributions.bernoulli import kl_of_trials
from gradmill_engine.distributions.categorical import AsCategorical, Categorical
from gradmill_engine.randomness import Noise


class Counts(Distribution):
    """Each is an exponential family in its logit, so the score is the count less its mean, up to
    a factor."""

    @property
    def top(self) -> float:
        """The largest count."""
        return self.layout.largest_count

    @property
    @abstractmethod
    def mean(self) -> Tensor:
        """[B, D]."""

    @abstractmethod
    def log_masses(self, counts: Tensor) -> Tensor:
        """Each variable's own log-probability, for counts [B, ..., D]."""

    @abstractmethod
    def flow(self, counts: Tensor) -> Tensor:
        """-(∂CDF/∂θ) / mass: how fast probability moves from each count to the next."""

    @property
    @abstractmethod
    def score_skew(self) -> Tensor | float:
        """As `tail_score` takes it."""

    def unseen_score(self, share: Tensor) -> Tensor:
        mass = self.unseen_mass
        return torch.minimum(mass, tail_score(mass.sqrt(), self.score_skew, share))

    def log_prob(self, samples: Tensor) -> Tensor:
        return self.log_masses(samples.double()).sum(-1)

    def window(self, width: int) -> Tensor:
        """[B, width, D]: consecutive counts, centred on each mean as far as the support allows."""
        first = (self.mean.round() - width // 2).clamp_(0, self.top + 1 - width)
        return first[:, None] + torch.arange(width, device=self.device)[:, None]

    def tabulate(self, window: Tensor) -> Categorical:
        """The same variables, with a category for each count of a window."""
        return Categorical(self.log_masses(window).mT.contiguous(), self.layout)

    def _logits_like(self, counts: Tensor) -> Tensor:
        return per_row(self.logits, counts.ndim - 2)


class Poisson(Counts):
    @cached_property
    def mean(self) -> Tensor:
        return self.logits.exp()

    @property
    def unseen_mass(self) -> Tensor:
        return self.mean

    @property
    def score_skew(self) -> float:
        return 1.0

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        rates = noise.for_each_draw(self.mean, rows)
        return noise.sample_with(torch.poisson, rates).flatten(1, 2)

    def log_masses(self, counts: Tensor) -> Tensor:
        logits = self._logits_like(counts)
        return counts * logits - logits.exp() - torch.lgamma(counts + 1)

    def score(self, samples: Tensor) -> Tensor:
        return samples - per_row(self.mean, samples.ndim - 2)

    def flow(self, counts: Tensor) -> Tensor:
        return per_row(self.mean, counts.ndim - 2).expand_as(counts)

    def kl(self, reference: Self) -> Quantity:
        gradient = self.mean * (self.logits - reference.logits)
        return Quantity((gradient + (reference.mean - self.mean)).sum(1), gradient)


class Binomial(Counts, AsCategorical):
    """Successes in `total_count` trials, each of probability σ(θ)."""

    @property
    def mean(self) -> Tensor:
        return self.top * self.logits.sigmoid()

    @property
    def unseen_mass(self) -> Tensor:
        return self.mean * (-self.logits).sigmoid()

    @property
    def score_skew(self) -> Tensor:
        return (self.logits / 2).tanh().abs_()

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        # The rarer result is counted, since a probability near 1 has lost its digits.
        rarer = noise.for_each_draw((-self.logits.abs()).sigmoid(), rows)
        counts = noise.sample_with(torch.binomial, torch.full_like(rarer, self.top), rarer)
        return torch.where(per_row(self.logits, 2) > 0, self.top - counts, counts).flatten(1, 2)

    def log_masses(self, counts: Tensor) -> Tensor:
        logits, failures = self._logits_like(counts), self.top - counts
        ways = math.lgamma(self.top + 1) - torch.lgamma(counts + 1) - torch.lgamma(failures + 1)
        return ways + counts * logsigmoid(logits) + failures * logsigmoid(-logits)

    def score(self, samples: Tensor) -> Tensor:
        return samples * (-self._logits_like(samples)).sigmoid() - self.flow(samples)

    def flow(self, counts: Tensor) -> Tensor:
        return (self.top - counts) * self._logits_like(counts).sigmoid()

    @cached_property
    def categorical(self) -> Categorical:
        """Over the whole support, for enumeration."""
        return self.tabulate(self.window(int(self.top) + 1))

    def kl(self, reference: Self) -> Quantity:
        return kl_of_trials(self.logits, reference.logits, self.top)


class NegativeBinomial(Counts):
    """Successes, each of probability σ(θ), before `total_count` failures."""

    _sign = 1

    @property
    def mean(self) -> Tensor:
        return self._stops * (self._sign * self.logits).exp()

    @property
    def unseen_mass(self) -> Tensor:
        return self._stops * (self._sign * self.logits).sigmoid()

    @property
    def score_skew(self) -> Tensor:
        return 1 + (self._sign * self.logits).sigmoid()

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        odds = noise.for_each_draw((self._sign * self.logits).exp(), rows)
        rates = noise.gamma(torch.full_like(odds, self._stops)).mul_(odds)
        return noise.sample_with(torch.poisson, rates).flatten(1, 2)

    def log_masses(self, counts: Tensor) -> Tensor:
        logits, stops = self._sign * self._logits_like(counts), self._stops
        ways = torch.lgamma(counts + stops) - torch.lgamma(counts + 1) - math.lgamma(stops)
        return ways + counts * logsigmoid(logits) + stops * logsigmoid(-logits)

    def score(self, samples: Tensor) -> Tensor:
        logits = self._sign * self._logits_like(samples)
        return self._sign * (samples * (-logits).sigmoid() - self._stops * logits.sigmoid())

    def flow(self, counts: Tensor) -> Tensor:
        going_on = (self._sign * self._logits_like(counts)).sigmoid()
        return (counts + self._stops) * (self._sign * going_on)

    def kl(self, reference: Self) -> Quantity:
        own, other = self._sign * self.logits, self._sign * reference.logits
        going_on = self.mean * (logsigmoid(own) - logsigmoid(other))
        stopping = self._stops * (logsigmoid(-own) - logsigmoid(-other))
        return Quantity((going_on + stopping).sum(1), self._sign * going_on)

    @property
    def _stops(self) -> float:
        return self.layout.total_count or 1.0


class Geometric(NegativeBinomial):
    """Failures before the first success, of probability σ(θ): a negative binomial with a
    `total_count` of 1, in which success and failure have changed places."""

    _sign = -1

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        waits = noise.exponential(rows, self.layout.variables).flatten(1, 2)
        return waits.div_(-logsigmoid(-self.logits)[:, None]).floor_()

    def entropy(self) -> Quantity:
        failing = self.mean * logsigmoid(-self.logits)
        return Quantity(-(failing + logsigmoid(self.logits)).sum(1), failing)
