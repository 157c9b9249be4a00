"""Discrete variables as the argmax of noisy keys, and the points between their values.

A categorical variable's keys are its log-probabilities plus Gumbel noise, and its points lie in the
simplex. A bit's key is its logit plus logistic noise, and its points lie in [0, 1]. Keys, points
and slopes are all [B, ..., *E].
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.distributions.base import per_row
from gradmill_engine.estimators.parts.rows import draw_groups
from gradmill_engine.interface import Context, Rows
from gradmill_engine.randomness.noise import Noise

# The key of a forbidden category. Its softmax is exactly 0 at any `tau`, and unlike -inf it has a
# finite derivative by `tau`.
_FORBIDDEN = -1e12


@dataclass(frozen=True, slots=True)
class Simplex:
    distribution: Categorical

    def draw_keys(self, noise: Noise) -> Tensor:
        log_probs = self.distribution.log_probs
        return noise.gumbel(*log_probs.shape[1:]).add_(log_probs[:, None]).clamp_(min=_FORBIDDEN)

    def keys_given(self, samples: Tensor, noise: Noise, draws: int) -> tuple[Tensor, Tensor]:
        """[B, R, draws, D, K]: keys whose argmax is `samples`, and the derivative of each by its
        own log-probability (Maddison, Tarlow and Minka 2014, arXiv:1411.0030)."""
        log_probs = per_row(self.distribution.log_probs, 2)
        log_waits = noise.exponential(draws, *log_probs.shape[3:]).log_()
        winners = samples[:, :, None, :, None].expand(*log_waits.shape[:4], 1)
        first = log_waits.gather(4, winners)
        delays = log_waits.sub_(log_probs).scatter_(4, winners, -torch.inf)
        keys = torch.logaddexp(delays, first).neg_().clamp_(min=_FORBIDDEN)
        return keys, delays.sub_(first).sigmoid_()

    def harden(self, keys: Tensor) -> Tensor:
        return keys.argmax(-1)

    def corners(self, samples: Tensor) -> Tensor:
        return self.distribution.one_hot(samples)

    def soften(self, keys: Tensor) -> Tensor:
        return keys.softmax(-1)

    def pull_back(self, points: Tensor, slopes: Tensor) -> Tensor:
        """J(y) v: slopes by the points that `soften` gave, as slopes by its keys."""
        return points * (slopes - (points * slopes).sum(-1, keepdim=True))

    def through_mean(self, slopes: Tensor) -> Tensor:
        return self.distribution.through_softmax(slopes)

    def through_normalising(self, slopes: Tensor) -> Tensor:
        """Slopes [B, R, D, K] by the log-probabilities, as slopes by the logits."""
        return slopes - self.distribution.probs[:, None] * slopes.sum(-1, keepdim=True)

    def score_of_keys(self, keys: Tensor) -> Tensor:
        """That of the keys' joint density, with the raw logits as the Gumbels' locations."""
        distribution = self.distribution
        waits = (distribution.log_probs[:, None] - keys).exp_()
        return (1 - waits) * distribution.allowed[:, None]


@dataclass(frozen=True, slots=True)
class UnitInterval:
    distribution: Bernoulli

    def draw_keys(self, noise: Noise) -> Tensor:
        logits = self.distribution.logits
        return noise.logistic(logits.shape[1]).add_(logits[:, None])

    def keys_given(self, samples: Tensor, noise: Noise, draws: int) -> tuple[Tensor, Tensor]:
        signs = 2 * samples[:, :, None] - 1
        towards = signs * per_row(self.distribution.logits, 2)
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
        return (self.distribution.probs * self.distribution.complements)[:, None] * slopes

    def through_normalising(self, slopes: Tensor) -> Tensor:
        return slopes

    def score_of_keys(self, keys: Tensor) -> Tensor:
        return torch.tanh((keys - self.distribution.logits[:, None]) / 2)


Relaxation: TypeAlias = Simplex | UnitInterval


def relaxation_of(context: Context) -> Relaxation:
    choices = context.choices
    return Simplex(choices) if isinstance(choices, Categorical) else UnitInterval(choices)


def draw_corners(context: Context, noise: Noise) -> Rows:
    """Independent draws, as points at which the reward's gradient is due."""
    rows = draw_groups(context, noise)
    assert rows.samples is not None
    rows.points = relaxation_of(context).corners(rows.samples)
    return rows
