"""What every distribution offers, with the dense forms of the score reductions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray, as_tensor, backend_for, dot_rows
from gradmill_engine.randomness import Noise
from gradmill_protocol.work.layout import Layout

_Values = TypeVar("_Values", Tensor, BackendArray)

# A tail that should get three draws gets none 5% of the time.
TAIL_DRAWS = 3
# Times Student's t, this covers an outcome that was due 2.8 draws, which gets none 6% of the time.
# A common outcome has a smaller score, so at a probability of 1/2 it counts as about one draw.
MOST_RARE_DRAWS = 1.4
# A rare outcome's probability counts up to this many times over again.
_MOST_CAUTION = 2
_RARE_DRAWS_TO_HALVE_IT = 8


@dataclass(slots=True)
class PowerSums:
    """For a statistic t equal to the score plus a constant, and weights w [B, P, N]:
    `linear` is Σ w t and `quadratic` is Σ w t², each [B, P, *E]."""

    linear: Tensor
    quadratic: Tensor | None
    """None when t is 0 or 1, and so its own square."""
    categories: Tensor | None = None
    """As in `Summary`."""


class Quantity(NamedTuple):
    """A function of each problem's distribution, with its gradient by the tempered logits."""

    value: Tensor
    """[B]."""
    gradient: Tensor
    """[B, *E]."""


class Outcomes(NamedTuple):
    samples: Tensor
    """[B, N, D]."""
    probs: Tensor
    """[B, N]."""


def per_row(parameter: Tensor, axes: int) -> Tensor:
    """Insert `axes` axes after the batch axis, so that a parameter broadcasts over rows."""
    return parameter[(slice(None), *(None,) * axes)]


def per_entry(values: _Values, like: _Values) -> _Values:
    """Append axes, so that one value for each problem or row broadcasts over `like`."""
    return values.reshape(*values.shape, *(1,) * (like.ndim - values.ndim))


def tail_score(scale: Tensor, skew: Tensor | float, share: Tensor) -> Tensor:
    """`unseen_score` for an unbounded score: a few more draws from a tail of mass `share` / 4.

    `scale` is the score's standard deviation, and `skew` its third cumulant over its second. The
    quantile is the Cornish-Fisher expansion's.
    """
    share = per_entry(share, scale)
    z = -torch.special.ndtri((share / 4).clamp_(1e-16, 0.125))
    quantile: Tensor = z * scale + (z.square() - 1) * skew / 6
    return quantile.mul_(share * TAIL_DRAWS**0.5)


class Distribution(ABC):
    """B problems of D variables.

    Samples are [B, ..., D]: int64 for categorical variables and rankings, and otherwise float64.
    """

    def __init__(self, logits: Tensor, layout: Layout, temperature: float = 1.0) -> None:
        self.layout = layout
        self.device = logits.device
        self.backend = backend_for(logits.device)
        self.problems = logits.shape[0]
        self._given, self._temperature = logits, temperature

    @cached_property
    def logits(self) -> Tensor:
        """[B, *E], tempered, in float64. Never write to it: it may be the request's own."""
        logits = self._given.double()
        return logits if self._temperature == 1 else logits / self._temperature

    def mapped(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """For the problems that `change` selects, joins or moves: see `map_arrays`."""
        logits = change(self._given, *(other._given for other in others))
        return type(self)(logits, self.layout, self._temperature)

    @abstractmethod
    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        """`rows` independent draws for each replicate: [B, R x rows, D]."""

    def sample_compactly(self, noise: Noise, rows: int) -> Tensor:
        """The same draws. Independent bits are uint8, which take an eighth of the time to move."""
        return self.sample(noise, rows)

    @abstractmethod
    def log_prob(self, samples: Tensor) -> Tensor:
        """The joint log-probability: [B, ...]."""

    @abstractmethod
    def score(self, samples: Tensor) -> Tensor:
        """The gradient of `log_prob` with respect to `logits`: [B, ..., *E]."""

    def as_samples(self, values: Tensor) -> Tensor:
        """Values of any dtype, in the one that samples have."""
        return values.long() if self.layout.family.is_index else values.double()

    def entropy(self) -> Quantity:
        """Only where `layout.has_entropy`."""
        raise NotImplementedError

    def kl(self, reference: Self) -> Quantity:
        """KL(self || reference), where `layout.has_kl`. `reference` allows all that this does."""
        raise NotImplementedError

    @property
    def support(self) -> Tensor:
        """[B] int64: the number of outcomes, where they are few enough to list."""
        raise NotImplementedError

    def outcomes(self, numbers: Tensor) -> Outcomes:
        """Outcomes by their numbers [B, N], each under `support`. Number 0 is the mode."""
        raise NotImplementedError

    @property
    def unseen_mass(self) -> Tensor:
        """[B, *E]: the score's variance, which for a rare outcome is about its probability."""
        raise NotImplementedError

    def unseen_score(self, share: Tensor) -> Tensor:
        """[B, *E]: how far the outcomes that 1 / `share` [B] draws can miss may move the mean
        score. For a score of at most 1, that is about one draw, or all that the outcome weighs."""
        mass, draw = self.backend.view(self.unseen_mass), self.backend.view(share)
        one_draw = per_entry(draw, mass)
        # Until some rare outcomes have come up, the rewards seen say little about theirs.
        rare_draws = dot_rows(mass, self.backend.astype(mass < one_draw, "float64")) / draw
        caution = 1 + _MOST_CAUTION / (1 + rare_draws / _RARE_DRAWS_TO_HALVE_IT)
        most = 1 - mass
        most *= one_draw * MOST_RARE_DRAWS
        return as_tensor(self.backend.xp.minimum(mass * per_entry(caution, mass), most))

    def weighted_score(self, samples: Tensor, weights: Tensor) -> Tensor:
        """Σ_i weights[b, i] score(samples[b, i]): [B, *E]."""
        scores = self.score(samples)
        return (weights[:, None] @ scores.flatten(2)).view(self.problems, *scores.shape[2:])

    def replicate_sums(self, samples: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Σ_r g_r and Σ_r g_r², where g_r = Σ_m weights[b, r, m] score(samples[b, r, m])."""
        scores = self.score(samples)
        gradients = (per_entry(weights, scores) * scores).sum(2)
        return gradients.sum(1), gradients.square().sum(1)

    def power_sums(self, samples: Tensor, weights: Tensor, *, sparse: bool) -> PowerSums:
        """`sparse` allows a result that lists only the categories drawn."""
        scores = self.score(samples)
        flat, shape = scores.flatten(2), (*weights.shape[:2], *scores.shape[2:])
        return PowerSums(
            torch.bmm(weights, flat).view(shape), torch.bmm(weights, flat.square()).view(shape)
        )
