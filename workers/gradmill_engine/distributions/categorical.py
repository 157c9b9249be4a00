"""Categorical variables. No reduction here builds a rows x variables x categories tensor."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import add_at, as_tensor
from gradmill_engine.distributions.base import Distribution, Outcomes, PowerSums, Quantity, per_row
from gradmill_engine.distributions.inverse_cdf import draw_categories
from gradmill_engine.randomness import Noise
from gradmill_protocol.work.layout import NEGLIGIBLE_GAP

_LOG2_E = math.log2(math.e)
# From here on, one softmax is quicker than its steps. On short rows it is far slower.
_LONG_ROW = 64
_NEGLIGIBLE_MASS = 1e-304
# The key of a forbidden category. Its softmax is exactly 0 at any `tau`, and unlike -inf it has a
# finite derivative by `tau`.
_FORBIDDEN = -1e12


class Categorical(Distribution):
    @cached_property
    def logits(self) -> Tensor:
        """[B, D, K], shifted so that each variable's largest is 0; -inf where forbidden."""
        shifted = self._shifted()
        return shifted.masked_fill_(shifted <= -NEGLIGIBLE_GAP, -torch.inf)

    @cached_property
    def masses(self) -> Tensor:
        """Probabilities, or a multiple of them."""
        if self._has_long_rows:
            return self.probs
        # torch's exp calls MKL, which on AMD processors takes three times as long as this.
        return self._shifted().mul_(_LOG2_E).exp2_()

    @cached_property
    def allowed(self) -> Tensor:
        return self.logits > -torch.inf

    @cached_property
    def probs(self) -> Tensor:
        if self._has_long_rows:
            probs = self._given.softmax(-1, dtype=torch.float64)
            return torch.threshold_(probs, _NEGLIGIBLE_MASS, 0.0)
        masses = torch.threshold(self.masses, _NEGLIGIBLE_MASS, 0.0)
        return masses.div_(masses.sum(-1, keepdim=True))

    @cached_property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    @cached_property
    def mode(self) -> Tensor:
        """[B, D]."""
        return as_tensor(self.backend.view(self._given).argmax(-1))

    @cached_property
    def by_probability(self) -> Tensor:
        """[B, D, K]: each variable's categories, likeliest first, so forbidden ones come last."""
        return self.logits.argsort(dim=-1, descending=True, stable=True)

    @property
    def unseen_mass(self) -> Tensor:
        return torch.addcmul(self.probs, self.probs, self.probs, value=-1)

    @property
    def categorical(self) -> Self:
        return self

    def from_categorical(self, gradient: Tensor) -> Tensor:
        return gradient

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        return draw_categories(self.masses, noise, rows)

    def lookup(self, table: Tensor, samples: Tensor) -> Tensor:
        """The entries of a [B, D, K] table at samples [B, ..., D]."""
        return table.gather(2, samples.flatten(1, -2).mT).mT.reshape(samples.shape)

    def log_prob(self, samples: Tensor) -> Tensor:
        return self.lookup(self.log_probs, samples).sum(-1)

    def corners(self, samples: Tensor) -> Tensor:
        """Samples as one-hot points."""
        shape = (*samples.shape, self._given.shape[-1])
        zeros = torch.zeros(shape, dtype=torch.float64, device=self.device)
        return zeros.scatter_(-1, samples[..., None], 1.0)

    def score(self, samples: Tensor) -> Tensor:
        return self.corners(samples).sub_(per_row(self.probs, samples.ndim - 2))

    def entropy(self) -> Quantity:
        return self._mean_of(-self.log_probs)

    def kl(self, reference: Self) -> Quantity:
        return self._mean_of(self.log_probs - reference.log_probs)

    @cached_property
    def support(self) -> Tensor:
        return self.allowed.sum(-1).prod(-1)

    def outcomes(self, numbers: Tensor) -> Outcomes:
        counts = self.allowed.sum(-1, keepdim=True)
        # An outcome's number, written with each variable's count as a radix, gives the ranks.
        ranks = numbers[:, None] // (counts.cumprod(1) // counts) % counts
        samples = self.by_probability.gather(2, ranks).mT
        return Outcomes(samples, self.lookup(self.probs, samples).prod(-1))

    def through_mean(self, slopes: Tensor) -> Tensor:
        """J(p) v, for slopes v [B, ..., D, K] with respect to the probabilities."""
        axes = slopes.ndim - 3
        probs = per_row(self.probs, axes)
        mode = per_row(self.mode, axes).expand(slopes.shape[:-1])[..., None]
        # Taking off the mode's slope first keeps its entry from cancelling when p is nearly 1.
        slopes = slopes - slopes.gather(-1, mode)
        return probs * (slopes - (probs * slopes).sum(-1, keepdim=True))

    def weighted_score(self, samples: Tensor, weights: Tensor) -> Tensor:
        drawn = self._totals(samples, weights[:, None])[:, 0]
        # A row of the gradient sums to 0, which gives the mode's entry without cancellation.
        gradient = drawn.sub_(self.probs * weights.sum(1)[:, None, None])
        mode = self.mode[..., None]
        gradient.scatter_(2, mode, 0.0)
        return gradient.scatter_(2, mode, -gradient.sum(2, keepdim=True))

    def replicate_sums(self, samples: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """With c the weight that a replicate puts on a category and W its total, g = c - p W."""
        problems, _, _, variables = samples.shape
        total = weights.sum(2, keepdim=True)
        shape = (problems, -1, variables)
        each = weights[..., None].expand(samples.shape)
        terms = [each, each * self._weight_on_same(samples, each), each * total[..., None]]
        stacked = torch.stack([term.reshape(shape).mT for term in terms], 1)
        drawn, squares, crossed = self._totals(samples.reshape(shape), stacked).unbind(1)
        probs = self.probs
        spread = squares - probs * (2 * crossed - probs * total.square().sum(1, keepdim=True))
        return drawn - probs * total.sum(1, keepdim=True), spread

    def power_sums(self, samples: Tensor, weights: Tensor, *, sparse: bool) -> PowerSums:
        rows = samples.shape[1]
        if not (sparse and self._given.shape[-1] > 2 * rows):
            return PowerSums(self._totals(samples, weights), None)
        # Rows that drew the same category agree on one of their numbers as its slot. Only the
        # entries that were written are read, so the scratch tensor needs no clearing.
        backend = self.backend
        categories = backend.view(samples).swapaxes(1, 2)
        powers = backend.view(weights).swapaxes(0, 1)
        entries = backend.flat_indices(categories, self._given.shape[-1])
        scratch = backend.empty((self._given.numel(),), "int32")
        numbers = backend.arange(samples.numel(), dtype="int32")
        scratch[entries] = numbers.reshape(*entries.shape)
        sums = backend.zeros((len(powers), *entries.shape))
        slots = backend.astype(scratch.take(entries), "int64")
        if entries.shape[1] > 1:
            powers = sums + powers[:, :, None]
        for power in range(len(powers)):
            add_at(sums[power], slots, powers[power])
        return PowerSums(as_tensor(sums.swapaxes(0, 1)), None, as_tensor(categories))

    def draw_keys(self, noise: Noise) -> Tensor:
        """[B, R, D, K]: the log-probabilities plus Gumbel noise. Their argmax is a draw."""
        keys = noise.gumbel(*self.log_probs.shape[1:]).add_(self.log_probs[:, None])
        return keys.clamp_(min=_FORBIDDEN)

    def keys_given(self, samples: Tensor, noise: Noise, draws: int) -> tuple[Tensor, Tensor]:
        """[B, R, draws, D, K]: keys whose argmax is `samples`, and the derivative of each by its
        own log-probability (Maddison, Tarlow and Minka 2014, arXiv:1411.0030)."""
        log_probs = per_row(self.log_probs, 2)
        log_waits = noise.exponential(draws, *log_probs.shape[3:]).log_()
        winners = samples[:, :, None, :, None].expand(*log_waits.shape[:4], 1)
        first = log_waits.gather(4, winners)
        delays = log_waits.sub_(log_probs).scatter_(4, winners, -torch.inf)
        keys = torch.logaddexp(delays, first).neg_().clamp_(min=_FORBIDDEN)
        return keys, delays.sub_(first).sigmoid_()

    def harden(self, keys: Tensor) -> Tensor:
        return keys.argmax(-1)

    def soften(self, keys: Tensor) -> Tensor:
        """Points in the simplex, between its `corners`."""
        return keys.softmax(-1)

    def pull_back(self, points: Tensor, slopes: Tensor) -> Tensor:
        """J(y) v: slopes by the points that `soften` gave, as slopes by its keys."""
        return points * (slopes - (points * slopes).sum(-1, keepdim=True))

    def through_normalising(self, slopes: Tensor) -> Tensor:
        """Slopes [B, R, D, K] by the log-probabilities, as slopes by the logits."""
        return slopes - self.probs[:, None] * slopes.sum(-1, keepdim=True)

    def score_of_keys(self, keys: Tensor) -> Tensor:
        """That of the keys' joint density, with the raw logits as the Gumbels' locations."""
        waits = (self.log_probs[:, None] - keys).exp_()
        return (1 - waits) * self.allowed[:, None]

    def _mean_of(self, log_ratios: Tensor) -> Quantity:
        """The log-probability inside `log_ratios` adds no gradient, since a score's mean is 0."""
        log_ratios = log_ratios.masked_fill_(~self.allowed, 0.0)
        return Quantity((self.probs * log_ratios).sum((1, 2)), self.through_mean(log_ratios))

    @property
    def _has_long_rows(self) -> bool:
        return self._temperature == 1 and self._given.shape[-1] >= _LONG_ROW

    def _shifted(self) -> Tensor:
        shifted = self._given.to(torch.float64, copy=True)
        shifted.sub_(self._given.amax(-1, keepdim=True).double())
        return shifted if self._temperature == 1 else shifted.div_(self._temperature)

    def _totals(self, samples: Tensor, weights: Tensor) -> Tensor:
        """Sum weights [B, P, N] or [B, P, D, N] by the category drawn: [B, P, D, K]."""
        problems, rows, variables = samples.shape
        shape = (problems, weights.shape[1], variables, rows)
        weights = weights if weights.ndim == 4 else weights[:, :, None].expand(shape)
        totals = weights.new_zeros(*shape[:3], self._given.shape[-1])
        return totals.scatter_add_(3, samples.mT[:, None].expand(shape), weights)

    def _weight_on_same(self, samples: Tensor, weights: Tensor) -> Tensor:
        """For each of [B, R, M, D], its replicate's total weight on the same category."""
        if samples.shape[2] == 1:
            return weights
        ordered, order = samples.sort(dim=2, stable=True)
        starts = ordered.diff(dim=2, prepend=ordered[:, :, :1]) != 0
        slots = torch.empty_like(order).scatter_(2, order, starts.cumsum(2))
        return torch.zeros_like(weights).scatter_add_(2, slots, weights).gather(2, slots)


class AsCategorical(Distribution):
    """Variables with a finite range, which is listed as categories."""

    @cached_property
    @abstractmethod
    def categorical(self) -> Categorical: ...

    @property
    def support(self) -> Tensor:
        return self.categorical.support

    def outcomes(self, numbers: Tensor) -> Outcomes:
        samples, probs = self.categorical.outcomes(numbers)
        return Outcomes(self.as_samples(samples), probs)
